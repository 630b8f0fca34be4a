"""The disk cache of features: its contents under faults, and the number of its files."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules.io import feature_cache
from datamodules.io.feature_cache import FeatureCache

pytestmark = pytest.mark.usefixtures("empty_cache")
DIGESTS = [f"image{index}" for index in range(40)]
VALUES = torch.arange(120.0).view(40, 3)


def read_hits(cache, digests=DIGESTS):
    """Return the digests that `cache` has, after checking their values."""
    out = torch.full((len(digests), 3), torch.nan)
    missing_rows = cache.read_into(digests, out)
    rows = [row for row in range(len(digests)) if row not in missing_rows]
    assert out[rows].equal(VALUES[[DIGESTS.index(digests[row]) for row in rows]])
    return [digests[row] for row in rows]


def write_blocks(cache, start=0, stop=40, block_size=4):
    for row in range(start, stop, block_size):
        cache.write(DIGESTS[row : row + block_size], VALUES[row : row + block_size])


def test_any_selection_of_rows_is_read_in_its_order(monkeypatch):
    monkeypatch.setattr(feature_cache, "_READ_BUFFER_BYTES", 60)
    write_blocks(FeatureCache("key"), 0, 16)
    write_blocks(FeatureCache("key"), 12, 32)
    cache = FeatureCache("key")

    @given(st.lists(st.sampled_from(DIGESTS)))
    def check_selection(digests):
        assert read_hits(cache, digests) == [item for item in digests if item in DIGESTS[:32]]

    check_selection()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(5, 2, 3), (1, 1)])
def test_rows_are_stored_in_their_dtype(empty_cache, dtype, shape):
    values = torch.arange(200).view(10, 20).to(dtype).T[: shape[0], :6]
    values = values[:, :1] if len(shape) == 2 else values.reshape(shape)
    FeatureCache("key").write(DIGESTS[: len(values)], values)
    ((_, actual),) = FeatureCache("key").read(DIGESTS, values[0].numel())
    assert actual.dtype == dtype
    assert actual.equal(values.flatten(1))
    assert next(empty_cache.rglob("*.data")).stat().st_size == values.nbytes


def test_threads_append_to_two_files_that_other_instances_can_read(empty_cache):
    writer, reader = FeatureCache("key"), FeatureCache("key")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: write_blocks(writer, row, row + 1, 1), range(20)))
    reader.refresh_index()
    assert read_hits(reader) == DIGESTS[:20]
    write_blocks(writer, 20)
    reader.refresh_index()
    assert read_hits(reader) == read_hits(writer) == DIGESTS
    assert sorted(path.suffix for path in empty_cache.rglob("*.*")) == [".data", ".index"]


def test_a_forked_process_does_not_append_to_its_parents_files(empty_cache, monkeypatch):
    write_blocks(cache := FeatureCache("key"), 0, 20)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    write_blocks(cache, 20)
    assert len(list(empty_cache.rglob("*.data"))) == 2


@pytest.mark.parametrize("suffix", [".data", ".index"])
def test_corruption_of_any_byte_loses_at_most_two_blocks(empty_cache, suffix):
    write_blocks(FeatureCache("key"))
    path = next(empty_cache.rglob(f"*{suffix}"))
    content = path.read_bytes()

    @given(st.integers(0, len(content) - 1), st.integers(0, 7))
    def check_bit_flip(offset, bit):
        corrupt = bytearray(content)
        corrupt[offset] ^= 1 << bit
        path.write_bytes(corrupt)
        assert 32 <= len(read_hits(FeatureCache("key"))) < 40

    check_bit_flip()


@pytest.mark.parametrize("suffix", [".data", ".index"])
def test_an_incomplete_block_appears_once_it_is_complete(empty_cache, suffix):
    write_blocks(FeatureCache("key"))
    path = next(empty_cache.rglob(f"*{suffix}"))
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    cache = FeatureCache("key")
    assert [digest for digest in DIGESTS if digest in cache] == read_hits(cache) == DIGESTS[:36]
    path.write_bytes(content)
    cache = FeatureCache("key") if suffix == ".data" else cache  # A writer ends with the index.
    cache.refresh_index()
    assert read_hits(cache) == DIGESTS


def test_a_recomputed_row_replaces_a_corrupt_one_in_later_runs(empty_cache):
    write_blocks(FeatureCache("key"))
    path = next(empty_cache.rglob("*.data"))
    path.write_bytes(b"\1" + path.read_bytes()[1:])
    cache = FeatureCache("key")
    assert read_hits(cache) == DIGESTS[1:]
    assert DIGESTS[0] not in cache
    write_blocks(cache, 0, 1, 1)
    assert read_hits(FeatureCache("key")) == DIGESTS


def test_a_row_of_another_width_is_a_miss():
    FeatureCache("key").write(DIGESTS[:1], VALUES[:1, :2])
    assert read_hits(FeatureCache("key")) == []


def test_a_cache_that_is_cleared_while_in_use_starts_again(empty_cache):
    write_blocks(cache := FeatureCache("key"), 0, 20)
    shutil.rmtree(empty_cache)
    write_blocks(cache, 20)
    assert read_hits(cache) == read_hits(FeatureCache("key")) == DIGESTS[20:]


def test_the_files_of_many_small_runs_are_merged_once_they_are_inactive(empty_cache):
    for row in range(38):
        write_blocks(FeatureCache("key"), row, row + 1, 1)
    paths = sorted(empty_cache.rglob("*.data"))
    assert len(paths) == 38
    paths[0].write_bytes(bytes(12))
    for path in paths[:-1]:
        os.utime(path, (0, 0))
    earlier_reader = FeatureCache("key")
    write_blocks(FeatureCache("key"), 38)
    assert len(list(empty_cache.rglob("*.*"))) == 4
    assert paths[-1].exists()
    assert read_hits(earlier_reader, DIGESTS[:38]) == DIGESTS[1:38]
    assert read_hits(FeatureCache("key")) == DIGESTS[1:]
