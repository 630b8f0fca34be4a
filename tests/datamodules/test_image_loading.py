"""How often image files are read and decoded, and that reused pixels equal freshly decoded ones."""

import gc
import hashlib
import multiprocessing
import os
import pickle
import sys
import threading
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile
from torch.nn.functional import interpolate

import ventralis
from datamodules import InputError, ResponseDataModule, images, workers
from datamodules.batches import ImageBatch, Sampling
from datamodules.copies import merge_copies
from datamodules.image_inputs import load_stimuli
from datamodules.io import image_inspection
from datamodules.io.image_records import IMAGE_RECORD_CACHE_KEY, ImageRecordCache
from datamodules.pixel_store import PixelStore
from datamodules.prefetch import get_chunk_size, map_image_chunks, prefetch_pixels
from datamodules.resizing import PixelFormat
from encoders import BackboneSpec, MeaningEncoder, RidgeEncoder
from numerics import memory
from tests.helpers import write_data

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def counts(monkeypatch):
    """Counts the hashes of PNG and JPEG files, each of which follows a read, and the decodes."""
    events, sha256, load = [], hashlib.sha256, ImageFile.ImageFile.load

    def record_hash(content=b""):
        if isinstance(content, bytes) and content.startswith((b"\x89PNG", b"\xff\xd8\xff")):
            events.append("hash")
        return sha256(content)

    def record_load(image):
        if image.tile:
            events.append("decode")
        return load(image)

    def pop_counts():
        counter = Counter(events)
        events.clear()
        return counter["hash"], counter["decode"]

    monkeypatch.setattr(hashlib, "sha256", record_hash)
    monkeypatch.setattr(ImageFile.ImageFile, "load", record_load)
    return pop_counts


def save_noise(directory, count, shape=(20, 30), suffix="png"):
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{index:03}.{suffix}" for index in range(count)]
    for seed, path in enumerate(paths):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*shape, 3), "u1")).save(path)
    return paths


def resize_file(path, size_px):
    with Image.open(path) as image:
        image.draft(None, (3 * size_px, 3 * size_px))
        batch = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    resized = interpolate(batch, (size_px, size_px), mode="bicubic", antialias=True)
    return resized[0].permute(1, 2, 0)


def fit_two_sizes(root):
    model = RidgeEncoder([BackboneSpec("pixels", size_px=size_px) for size_px in (4, 6)])
    data = ResponseDataModule(root, batch_size=16)
    return ventralis.fit(model, data, verbose=False), data


def test_a_cold_fit_decodes_once_and_a_warm_fit_never(tmp_path, counts):
    write_data(tmp_path, n_images=40)
    cold, data = fit_two_sizes(tmp_path)
    assert counts() == (40, 40)
    assert all(item.store.get_pixels(item.digest) is None for item in data.stimuli)
    warm, _ = fit_two_sizes(tmp_path)
    assert counts() == (40, 0)
    assert warm.scores.equals(cold.scores)
    save_noise(tmp_path / "new", 3)
    cold.model.predict(tmp_path / "new")
    assert counts() == (3, 3)


def test_a_meaning_fit_decodes_each_scene_once(tmp_path, counts):
    for path in save_noise(tmp_path / "images", 5, (40, 50)):
        (tmp_path / "maps").mkdir(exist_ok=True)
        np.save(tmp_path / "maps" / path.stem, np.random.default_rng(0).random((40, 50)))
    for expected_hash_count in (5, 10):  # A warm fit finds its patches' features by their pixels.
        model = MeaningEncoder([BackboneSpec("pixels", size_px=4)], patch_px=16)
        ventralis.fit(model, tmp_path, verbose=False)
        assert counts() == (expected_hash_count, 5)


def test_images_past_the_shared_budget_are_decoded_again(tmp_path, counts, monkeypatch):
    paths = save_noise(tmp_path / "images", 8)
    monkeypatch.setattr("datamodules.io.image_files._MIN_THREADED_COPY_BYTES", 0)
    expected = torch.stack([resize_file(path, 5) for path in paths])
    monkeypatch.setattr("datamodules.pixel_store.PixelStore._instances", set())
    monkeypatch.setattr(memory, "get_memory_budget", lambda _: 5 * 20 * 30 * 3)
    stimuli = load_stimuli(paths[:3]) + load_stimuli(paths[3:])
    counts()
    (chunk,) = prefetch_pixels([stimuli], lambda _: [PixelFormat(5), PixelFormat(7, 0.5)])
    assert ImageBatch(range(8), chunk).load_pixels(5).equal(expected)
    assert counts() == (3, 3)


@given(st.integers(20, 100), st.integers(20, 100), st.sets(st.integers(2, 17), min_size=1))
def test_reused_jpeg_pixels_equal_a_separate_decode(tmp_path_factory, height, width, sizes_px):
    (path,) = save_noise(tmp_path_factory.mktemp("jpeg"), 1, (height, width), "jpg")
    for _ in ("stored", "not stored"):
        (stimulus,) = load_stimuli(path)
        attached = stimulus.attach_pixels(stimulus.resize_pixels(list(map(PixelFormat, sizes_px))))
        for size_px in sizes_px:
            assert attached.load_pixels(size_px).equal(resize_file(path, size_px))


def test_only_a_fit_decodes_a_large_jpeg_at_full_size(tmp_path, counts, monkeypatch):
    monkeypatch.setattr(image_inspection, "_COMMON_SIZE_PX", 3)
    (path,) = save_noise(tmp_path / "images", 1, suffix="jpg")
    expected = images.hash_pixels(np.array(Image.open(path)))
    assert "pixel_digest" not in vars(load_stimuli(path)[0])
    assert merge_copies(load_stimuli(path))[0][0].pixel_digest == expected
    counts()
    assert merge_copies(load_stimuli(path))[0][0].pixel_digest == expected
    assert counts() == (1, 0)


def test_a_changed_file_is_never_used_under_its_old_digest(tmp_path):
    first, second = save_noise(tmp_path / "images", 2)
    stimuli, expected = load_stimuli([first]), resize_file(first, 5)
    first.write_bytes(second.read_bytes())
    stimuli[0].decode(5)[:] = 0
    assert ImageBatch([0], stimuli).load_pixels(5)[0].equal(expected)
    unpickled = pickle.loads(pickle.dumps(stimuli))
    images.release_pixels(stimuli)
    for stale in (stimuli, unpickled):
        with pytest.raises(InputError, match="changed while the run was reading it"):
            ImageBatch([0], stale).load_pixels(5)


def test_a_corrupt_record_is_replaced(tmp_path, empty_cache, counts):
    paths = save_noise(tmp_path / "images", 3)
    expected = [stimulus.pixel_digest for stimulus in load_stimuli(paths)]
    (data_path,) = (empty_cache / "features" / IMAGE_RECORD_CACHE_KEY).glob("*.data")
    data_path.write_bytes(data_path.read_bytes().replace(bytes.fromhex(expected[1]), bytes(32)))
    assert [stimulus.pixel_digest for stimulus in load_stimuli(paths)] == expected
    counts()
    assert [stimulus.pixel_digest for stimulus in load_stimuli(paths)] == expected
    assert counts() == (3, 0)


def test_invalid_files_also_fail_with_a_warm_cache(tmp_path):
    (path,) = save_noise(tmp_path, 1)
    content = bytearray(path.read_bytes())
    content[-13] ^= 1  # In the checksum of the pixel data
    path.write_bytes(content)
    Image.fromarray(np.full((4, 4), 1001, np.uint16)).save(tmp_path / "dark.png")
    for _ in range(2):
        with pytest.raises(InputError, match=r"2 of 2 images.*checksum.*no value above 1001"):
            load_stimuli(tmp_path)


def test_a_rank_starts_at_its_own_files_and_uses_the_records_of_others(
    tmp_path, monkeypatch, counts
):
    paths, read_paths = save_noise(tmp_path / "images", 8), []
    records = {file.digest: file.record for file in map(image_inspection.inspect_file, paths)}
    read_file = image_inspection._read_file

    def read_while_another_rank_finishes(path):
        read_paths.append(path)
        if path == paths[0]:
            ImageRecordCache().write_records(dict(list(records.items())[:6]))
        return read_file(path)

    monkeypatch.setattr(image_inspection, "_read_file", read_while_another_rank_finishes)
    monkeypatch.setattr("datamodules.io.image_records._REFRESH_INTERVAL_S", -1)
    monkeypatch.setattr(workers, "map_in_threads", lambda function, items, *_: map(function, items))
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    counts()
    actual = [stimulus.pixel_digest for stimulus in load_stimuli(paths)]
    assert actual == [record.pixel_digest for record in records.values()]
    assert read_paths == paths[6:] + paths[:6]
    assert counts() == (8, 2)


@pytest.fixture
def use_processes(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("workers are processes only on Linux")
    monkeypatch.setattr(workers, "_MIN_PROCESS_COUNT", 1)
    monkeypatch.setattr(workers, "_MIN_ITEMS_PER_PROCESS", 10)
    core_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(core_count)


@pytest.mark.usefixtures("use_processes")
def test_processes_return_results_of_any_size_in_order(monkeypatch):
    monkeypatch.setattr(workers, "_SLOT_BYTES", 2000)
    children, rng_state = multiprocessing.active_children(), torch.get_rng_state()
    results = list(workers.map_on_all_cores(lambda n: (os.getpid(), np.full(n, n)), range(200)))
    assert [values.tolist() for _, values in results] == [[n] * n for n in range(200)]
    assert len({pid for pid, _ in results} - {os.getpid()}) == 2
    assert set(multiprocessing.active_children()) <= set(children)
    assert torch.get_rng_state().equal(rng_state)


@pytest.mark.subprocess
@pytest.mark.usefixtures("use_processes")
def test_processes_decode_the_same_pixels_and_raise_plain_errors(tmp_path, counts):
    paths = save_noise(tmp_path / "images", 40)
    expected = torch.stack([resize_file(path, 5) for path in paths])
    digests = [images.hash_pixels(np.array(Image.open(path))) for path in paths]
    counts()
    for is_cold in (True, False):
        stimuli = load_stimuli(paths)
        assert [stimulus.pixel_digest for stimulus in stimuli] == digests
        assert {stimulus.is_in_memory for stimulus in stimuli} == {is_cold}
        assert ImageBatch(range(40), stimuli).load_pixels(5).equal(expected)
    assert counts() == (0, 0)
    paths[20].write_bytes(b"text")
    children = set(multiprocessing.active_children())
    with pytest.raises(InputError, match=r"^\S*020.png changed while .* Run again\.$"):
        ImageBatch(range(40), stimuli).load_pixels(5)
    assert set(multiprocessing.active_children()) <= children
    with pytest.raises(InputError, match=r"^Cannot read 1 of 40 images: \S*020.png \(not an"):
        load_stimuli(paths)


@pytest.mark.subprocess
@pytest.mark.usefixtures("use_processes")
def test_a_fit_prefetches_in_processes(tmp_path, counts, monkeypatch):
    write_data(tmp_path, n_images=40)
    monkeypatch.setattr(memory, "get_memory_budget", lambda _: 0)
    children, (actual, _) = multiprocessing.active_children(), fit_two_sizes(tmp_path)
    assert counts() == (0, 0)
    assert set(multiprocessing.active_children()) <= set(children)
    monkeypatch.setattr(workers, "_MIN_PROCESS_COUNT", 3)
    monkeypatch.setenv("VENTRALIS_CACHE", str(tmp_path / "other_cache"))
    assert actual.scores.equals(fit_two_sizes(tmp_path)[0].scores)
    assert counts() == (80, 80)


def test_a_dataloader_decodes_the_next_batch_during_a_step(tmp_path, monkeypatch):
    data = ResponseDataModule(images=save_noise(tmp_path / "images", 40), batch_size=4)
    data.load("predict")
    is_next_decoded, names, decode = threading.Event(), [], images.Stimulus.decode

    def record_decode(stimulus, size_px):
        names.append(stimulus.name)
        if stimulus.name == data.names[7]:
            is_next_decoded.set()
        return decode(stimulus, size_px)

    monkeypatch.setattr(images.Stimulus, "decode", record_decode)
    loader = data.create_dataloader(Sampling(get_pixel_formats=lambda _: [PixelFormat(5)]))
    with closing(iter(loader)) as batches:
        first = next(batches)
        assert is_next_decoded.wait(timeout=30)
        pixels = torch.cat([batch.load_pixels(5) for batch in (first, *batches)])
    assert sorted(names) == data.names
    assert pixels.equal(torch.stack([resize_file(path, 5) for path in data.images]))


@pytest.mark.parametrize(("card_gb", "expected"), [(2, 16), (12, 32), (85, 256)])
def test_chunks_are_sized_for_the_device(monkeypatch, card_gb, expected):
    monkeypatch.setattr(memory, "get_memory_budget", lambda _: 150_000_000 * card_gb)
    stimuli = load_stimuli(np.zeros((260, 2, 2, 3), np.uint8))
    assert get_chunk_size(torch.device("cpu")) == 16
    chunks = list(map_image_chunks(list, stimuli, lambda _: [PixelFormat(1)], torch.device("cuda")))
    assert len(chunks[0]) == expected
    assert [stimulus for chunk in chunks for stimulus in chunk] == stimuli
    assert all(PixelFormat(1) in stimulus.resized for chunk in chunks for stimulus in chunk)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and --cuda")
def test_a_copy_to_cuda_does_not_synchronize():
    pixels = torch.randint(256, (40, 8, 8, 3), dtype=torch.uint8)
    batch = ImageBatch(range(40), load_stimuli(pixels))
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = batch.load_pixels(8, device=torch.device("cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert actual.cpu().equal(pixels)


@pytest.mark.subprocess
@pytest.mark.usefixtures("use_processes")
def test_workers_store_no_pixels_and_leave_garbage_collection_enabled():
    store = PixelStore()

    def add_pixels(index):
        store.add_pixels(str(index), np.zeros((2, 2, 3), np.uint8))
        return store.get_pixels(str(index)) is not None, gc.isenabled()

    assert set(workers.map_on_all_cores(add_pixels, range(40))) == {(False, True)}
    assert add_pixels(0) == (True, True)
