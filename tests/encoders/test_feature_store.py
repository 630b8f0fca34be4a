"""Resident features and background writes: how often rows are computed and read, and faults."""

import errno
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

import ventralis
from datamodules import InputError
from datamodules.images import InMemoryStimulus
from datamodules.io.feature_cache import FeatureCache
from encoders import BackboneSpec, Tap
from encoders.features import FEATURE_SOURCES, FeaturePipeline, FeatureSource, SourceOutput
from numerics import memory
from tests.helpers import DEVICE, create_pixel_model, fit_pixels, write_data

pytestmark = pytest.mark.usefixtures("empty_cache")
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 2, 2, 3), np.uint8)
STIMULI = [InMemoryStimulus.from_pixels(str(row), image) for row, image in enumerate(PIXELS)]
VALUES = torch.from_numpy(PIXELS).flatten(1).float()
EXPECTED = torch.cat([VALUES[:, :4] / 2, VALUES], 1)


class CountingSource(FeatureSource):
    """Outputs 16 bytes of float32 and 12 bytes of uint8 per image."""

    divisor, image_count = 2, 0

    def list_outputs(self):
        return [SourceOutput("float", (4,), "float"), SourceOutput("byte", (2, 2, 3), "byte")]

    def extract(self, batch, device):
        self.image_count += len(batch.stimuli)
        pixels = torch.from_numpy(np.stack([item.content for item in batch.stimuli])).to(device)
        return [pixels.flatten(1)[:, :4] / self.divisor, pixels]

    def get_fingerprint(self, output_index):
        return {}

    def get_min_itemsize(self, output_index, device):
        return (4, 1)[output_index]


@pytest.fixture(autouse=True)
def _register_source(monkeypatch):
    monkeypatch.setitem(FEATURE_SOURCES, "counting", f"{__name__}:CountingSource")


@pytest.fixture
def read_counts(monkeypatch):
    """The number of rows that were read from the disk, by their width."""
    counts, read = Counter(), FeatureCache.read

    def count_rows(cache, digests, width):
        for rows, values in read(cache, digests, width):
            counts[width] += len(rows)
            yield rows, values

    monkeypatch.setattr(FeatureCache, "read", count_rows)
    return counts


def create_pipeline():
    return FeaturePipeline([BackboneSpec("counting")]).to(torch.device(DEVICE))


def fill_pipeline(pipeline):
    pipeline.keep_features(40)
    for start in range(0, 40, 8):
        pipeline.cache_features(STIMULI[start : start + 8])
    return pipeline


def assert_reads_rows(pipeline, rows=range(40), device=DEVICE):
    stimuli = [STIMULI[row] for row in rows]
    actual = pipeline.read_features(stimuli, pipeline.features, torch.device(device))
    assert (actual.dtype, actual.device.type) == (torch.float32, device)
    assert actual.cpu().equal(EXPECTED[list(rows)])


@pytest.mark.parametrize(
    ("budget_bytes", "expected_counts"),
    [
        (40 * 28, {}),
        (40 * 16 + 10 * 12, {12: 30}),
        (11 * 16, {4: 29, 12: 40}),
        (0, {4: 40, 12: 40}),
    ],
)
def test_only_rows_past_the_budget_are_read_back(
    monkeypatch, read_counts, budget_bytes, expected_counts
):
    monkeypatch.setattr(memory, "get_memory_budget", lambda _: budget_bytes)
    pipeline = fill_pipeline(create_pipeline())
    assert_reads_rows(pipeline)
    assert read_counts == expected_counts
    assert_reads_rows(pipeline, [39, 3, 3, 17, 0], "cpu")
    assert_reads_rows(pipeline, [])
    assert pipeline.sources[0].image_count == 40


def test_released_features_are_read_from_the_disk(read_counts):
    pipeline = fill_pipeline(create_pipeline())
    pipeline.release_features(pipeline.features[:1])
    assert_reads_rows(pipeline)
    assert read_counts == {4: 40}
    pipeline.release_features()
    assert_reads_rows(pipeline)
    assert read_counts == {4: 80, 12: 40}


@pytest.mark.parametrize(("include_cached", "expected_count"), [(True, 40), (False, 126)])
def test_cached_features_stay_resident_on_request(read_counts, include_cached, expected_count):
    create_pipeline().cache_features(STIMULI)
    pipeline, rng = create_pipeline(), np.random.default_rng(0)
    pipeline.keep_features(40, include_cached)
    for batch in np.concatenate([rng.permutation(40) for _ in range(3)]).reshape(-1, 8):
        assert_reads_rows(pipeline, batch.tolist())
    assert_reads_rows(pipeline, [1, 2, 3, 3, 2, 1])
    assert read_counts == {4: expected_count, 12: expected_count}
    assert pipeline.sources[0].image_count == 0


def test_outside_a_fit_features_are_written_at_once_and_not_kept(read_counts):
    pipeline = create_pipeline()
    with torch.inference_mode():
        assert_reads_rows(pipeline)
    assert not read_counts
    assert_reads_rows(other := create_pipeline())
    assert other.sources[0].image_count == 0
    assert_reads_rows(pipeline)
    assert read_counts == {4: 80, 12: 80}


def test_writes_do_not_block_until_the_queue_is_full(monkeypatch):
    can_write, write = threading.Event(), FeatureCache.write

    def write_later(*args):
        assert can_write.wait(60)
        write(*args)

    monkeypatch.setattr(FeatureCache, "write", write_later)
    monkeypatch.setattr("encoders.features.writer._MAX_PENDING_BYTES", 4 * 8 * 28)
    pipeline = fill_pipeline(create_pipeline())
    assert pipeline.count_uncached_bytes(STIMULI) == 40 * 28
    threading.Timer(0.05, can_write.set).start()
    pipeline.cache_features([InMemoryStimulus.from_pixels("new", PIXELS[0] // 2)])
    assert can_write.is_set()
    pipeline.release_features()
    assert create_pipeline().count_uncached_bytes(STIMULI) == 0


@pytest.mark.parametrize("is_fit", [False, True])
def test_infinite_features_are_neither_cached_nor_returned(empty_cache, is_fit):
    pipeline = create_pipeline()
    pipeline.sources[0].divisor = 0
    if is_fit:
        pipeline.keep_features(40)
    for _ in range(2):
        with pytest.raises(InputError, match="'counting' gives NaN or infinite"):
            assert_reads_rows(pipeline)
    assert not list(empty_cache.rglob("*.data"))


def test_a_full_disk_raises_in_flush_and_keeps_the_earlier_rows(monkeypatch):
    def open_on_full_disk(path, mode="r", *args, open_file=Path.open, **kwargs):
        if path.suffix == ".index" and mode == "ab":
            raise OSError(errno.ENOSPC, "full")
        return open_file(path, mode, *args, **kwargs)

    pipeline = create_pipeline()
    pipeline.cache_features(STIMULI[:32])
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_on_full_disk)
        with pytest.raises(OSError, match=r"no room for .*\.data"):
            fill_pipeline(pipeline).flush()
        pipeline.release_features()
    assert_reads_rows(pipeline)
    assert pipeline.sources[0].image_count == 32 + 2 * 8
    assert create_pipeline().count_uncached_bytes(STIMULI) == 0


def test_a_batch_of_large_outputs_is_split(monkeypatch, empty_cache):
    monkeypatch.setattr("encoders.features.pipeline._MAX_BATCH_BYTES", 20 * 28)
    create_pipeline().cache_features(STIMULI)
    assert [path.read_text().count("\n") for path in empty_cache.rglob("*.index")] == [3, 3]


def test_a_cold_fit_reads_no_features_and_a_warm_fit_reads_each_once(tmp_path, read_counts):
    write_data(tmp_path, 30)
    cold = fit_pixels(tmp_path)
    assert (read_counts[12], read_counts[192]) == (0, 0)
    warm = fit_pixels(tmp_path)
    assert (read_counts[12], read_counts[192]) == (30, 30)
    np.testing.assert_array_equal(warm.scores.r, cold.scores.r)
    cold.model.predict(tmp_path / "images")  # The fit left nothing resident.
    assert (read_counts[12], read_counts[192]) == (60, 60)


def test_a_failed_fit_leaves_its_features_on_the_disk_and_not_in_memory(tmp_path, read_counts):
    class FailingCallback(Callback):
        def on_train_batch_end(self, trainer, *_):
            stimuli.extend(trainer.datamodule.stimuli[:16])
            raise RuntimeError("injected")

    write_data(tmp_path, 30)
    model, stimuli = create_pixel_model(), []
    with pytest.raises(RuntimeError, match="injected"):
        ventralis.fit(model, tmp_path, callbacks=[FailingCallback()], verbose=False)
    model.pipeline.read_features(stimuli, model.pipeline.features)
    assert (read_counts[12], read_counts[192]) == (16, 16)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and --cuda")
def test_cuda_features_are_computed_and_gathered_without_synchronization():
    spec = BackboneSpec("test_resnet", "untrained", 32, [Tap("layer1", 2), Tap("layer2", "none")])
    pipeline = FeaturePipeline([spec]).to(device := torch.device("cuda", 0))
    pipeline.keep_features(40)
    pipeline.cache_features(STIMULI[:20])  # Moves the network to the GPU.
    torch.cuda.set_sync_debug_mode("error")
    try:
        pipeline.cache_features(STIMULI[20:])
        resident = pipeline.read_features(STIMULI[::-1], pipeline.features, device)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        pipeline.release_features()
    assert resident.cpu().equal(pipeline.read_features(STIMULI[::-1], pipeline.features))
