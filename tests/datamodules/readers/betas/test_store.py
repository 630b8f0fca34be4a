"""Joining a subject's files, in memory and in the cache."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
import torch
from nibabel.cifti2 import BrainModelAxis

from datamodules import InputError
from datamodules.grids import CiftiGrid, SurfaceGrid, VectorGrid, VolumeGrid
from datamodules.io.array_cache import cache_array
from datamodules.readers.betas import base, hdf5, store, streams
from datamodules.readers.betas.files import open_betas
from datamodules.readers.betas.store import find_measured_locations, load_betas
from datamodules.simulators.betas_files import write_betas

GRID = VolumeGrid((3, 2, 2), np.eye(4))
ALL_LOCATIONS = [np.arange(12)]


@pytest.fixture(params=["memory", "cache"])
def storage(request, monkeypatch, empty_cache):
    if request.param == "cache":
        monkeypatch.setattr(store, "MIN_CACHED_VALUES", 0)
    return request.param


@pytest.fixture
def values():
    return np.random.default_rng(0).normal(size=(14, 12)).astype(np.float32)


def create_file(path, values, grid=GRID):
    write_betas(path, values, grid)
    return open_betas(path)


def read_all(blocks, locations=ALL_LOCATIONS):
    trial_count = sum(block[0].trial_count for block in blocks)
    return load_betas(blocks, locations)(torch.arange(trial_count)).numpy()


def test_blocks_become_rows_and_parts_become_columns(tmp_path, values, storage, empty_cache):
    blocks = [
        [
            create_file(tmp_path / f"{run}.{index}.gii", part, SurfaceGrid(part.shape[1]))
            for index, part in enumerate(np.hsplit(rows, [5]))
        ]
        for run, rows in enumerate(np.vsplit(values, [1, 9]))
    ]
    # The selections have the same indices and sizes, so the cache key must tell them apart.
    for left, right in (([4, 0], [3]), ([4], [0, 3]), ([0], [4, 3]), ([], [0, 4, 3])):
        locations = [np.array(left, np.intp), np.array(right)]
        expected = np.hstack([values[:, left], values[:, 5:][:, right]])
        np.testing.assert_array_equal(read_all(blocks, locations), expected)
    np.testing.assert_array_equal(read_all(blocks[::-1], locations)[-1], expected[0])
    assert empty_cache.exists() == (storage == "cache")
    with pytest.raises(InputError, match=r"2\.1\.gii has 5 trials, but .*1\.0\.gii has 8"):
        read_all([[blocks[1][0], blocks[2][1]]], locations)


def test_zeros_in_a_whole_run_are_missing_unless_the_run_is_short(tmp_path, values):
    values[:6, 3] = values[6:11, 4] = values[12:, 5] = 0
    values[0, 3] = np.nan
    files = [
        create_file(tmp_path / f"{run}.nii", rows)
        for run, rows in enumerate(np.vsplit(values, [6, 12]))
    ]
    values[:6, 3] = np.nan
    np.testing.assert_array_equal(read_all([[file] for file in files]), values)


def test_zeros_that_integer_scaling_shifted_are_not_measured(tmp_path, values):
    values[:, 3] = 0
    image = nibabel.Nifti1Image(values.T.reshape(3, 2, 2, -1), np.eye(4), dtype=np.int16)
    image.to_filename(path := tmp_path / "a.nii")
    assert nibabel.load(path).get_fdata()[0, 1, 1].all()
    assert np.flatnonzero(~find_measured_locations([open_betas(path)])).tolist() == [3]
    assert np.isnan(read_all([[open_betas(path)]])).sum(0).tolist() == [0, 0, 0, 14, *[0] * 8]


@pytest.mark.usefixtures("storage")
def test_a_location_with_one_value_in_the_last_file_is_measured(tmp_path, values):
    values[:, 1], values[:, 2], values[:-1, 3], values[:-1, 4] = 0, np.nan, 0, np.nan
    files = [
        create_file(tmp_path / f"{run}.nii", rows) for run, rows in enumerate(np.vsplit(values, 7))
    ]
    assert np.flatnonzero(~find_measured_locations(files)).tolist() == [1, 2]
    assert np.flatnonzero(~find_measured_locations(files[:-1])).tolist() == [1, 2, 3, 4]


@pytest.mark.usefixtures("storage")
def test_an_infinite_value_is_an_error_unless_it_is_outside_the_mask(tmp_path, values, empty_cache):
    values[2, 7] = -np.inf
    blocks = [[create_file(tmp_path / "a.hdf5", values)]]
    with pytest.raises(InputError, match=r"a\.hdf5 has infinite values at 1 of .* trial 3"):
        read_all(blocks)
    assert not [*empty_cache.rglob("*.npy"), *empty_cache.rglob("*.partial")]
    np.testing.assert_array_equal(read_all(blocks, [np.arange(7)]), values[:, :7])


@pytest.mark.parametrize("suffix", [".nii", ".img"])
def test_the_cache_notices_new_values_with_the_same_size_and_mtime(
    tmp_path, values, monkeypatch, suffix
):
    monkeypatch.setattr(store, "MIN_CACHED_VALUES", 0)
    path = tmp_path / f"a{suffix}"
    nibabel.save(nibabel.Nifti1Image(values.T.reshape(3, 2, 2, -1), np.eye(4)), path)
    blocks = [[open_betas(path.with_suffix(suffix.replace("img", "hdr")))]]
    np.testing.assert_array_equal(read_all(blocks), values)
    before, content = path.stat(), path.read_bytes()[:-4] + np.float32(7).tobytes()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The clock advances in ticks.
        path.write_bytes(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_all(blocks)[-1, -1] == 7


@pytest.mark.usefixtures("empty_cache")
def test_concurrent_callers_write_once_and_a_corrupt_entry_is_rewritten(tmp_path, values):
    (source := tmp_path / "source").touch()
    writes = []

    def cache_values(_=None):
        def write_values(file):
            writes.append(file.write(values.data))

        return cache_array([source], b"", values.shape, np.float32, write_values)

    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(cache_values, range(4)))
    assert len(writes) == 1
    assert list(path.parent.iterdir()) == [path]
    content = path.read_bytes()
    # After a power failure, a file can be short, or have blocks of zeros.
    for corrupt_content in (b"", content[:200], content[:200] + bytes(40) + content[240:]):
        path.write_bytes(corrupt_content)
        np.testing.assert_array_equal(np.load(cache_values()), values)


def test_a_file_that_changes_during_the_read_is_not_cached(tmp_path):
    (source := tmp_path / "source").touch()
    with pytest.raises(InputError, match="source changed while it was read"):
        cache_array([source], b"", (0,), np.float32, lambda _: source.write_text("new"))


LARGE_GRIDS = {
    "nii.gz": VolumeGrid((40, 20, 10), np.eye(4)),
    "gii": SurfaceGrid(8000),
    "dtseries.nii": CiftiGrid(BrainModelAxis.from_surface(np.arange(8000), 8000, "CortexLeft")),
    **dict.fromkeys(("npy", "hdf5", "7.mat", "7.3.mat"), VectorGrid(8000)),
}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", LARGE_GRIDS)
def test_memory_is_near_the_size_of_the_masked_betas(tmp_path, monkeypatch, suffix):
    for module in (base, hdf5, streams):
        monkeypatch.setattr(module, "TILE_VALUES", 2**15)
    monkeypatch.setattr(streams, "CHUNK_BYTES", 2**16)
    monkeypatch.setattr(store, "MIN_CACHED_VALUES", 0)
    values = np.random.default_rng(0).random((500, 8000), np.float32)
    path = tmp_path / f"a.{suffix}"
    write_betas(path, values, LARGE_GRIDS[suffix], "7" if suffix == "7.mat" else "7.3")
    locations = np.arange(8000)[::-2]
    tracemalloc.start()
    stored = load_betas([[open_betas(path)]], [locations])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.4 * values[:, locations].nbytes
    np.testing.assert_array_equal(stored(torch.arange(500)), values[:, locations])
