"""The concurrent writing of a run's files."""

import errno
import hashlib
import json

import numpy as np
import pandas as pd
import pytest

from datamodules import ResponseDataModule
from datamodules.io import files, manifest
from tests.helpers import fit_pixels, read_matrix, save_data, write_data
from ventralis.run import heldout
from ventralis.run.report_inputs import read_top_images

RESULT_FILES = ["model.ckpt", "validation.h5", "heldout.h5", "top_images.h5", "scores.csv"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_data(root := tmp_path_factory.mktemp("data"), n_repeats=1)
    return root


@pytest.mark.parametrize("name", RESULT_FILES)
def test_a_file_that_cannot_be_flushed_leaves_the_run_unfinished(root, tmp_path, monkeypatch, name):
    def flush_to_disk(path):
        if name in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "_flush_to_disk", flush_to_disk)
    with pytest.raises(OSError, match=f"There is no room for .*{name}"):
        fit_pixels(root, tmp_path)
    assert (tmp_path / "UNFINISHED.txt").exists()
    assert not [*tmp_path.glob(f"*{name}*"), *tmp_path.glob("metrics.json")]
    assert not list(tmp_path.glob(files.PARTIAL_PATTERN))


def test_files_written_in_chunks_are_complete_and_in_the_manifest(root, tmp_path, monkeypatch):
    monkeypatch.setattr(heldout, "_VALUES_PER_WRITE", 35)
    monkeypatch.setattr(manifest, "_READ_BYTES", 1000)
    # A single closed-form fit saves no progress, so it need not hash its responses.
    monkeypatch.setattr(ResponseDataModule, "compute_fingerprint", None)
    blocks = fit_pixels(root, tmp_path).model.heldout.predictions.blocks
    path = tmp_path / "heldout.h5"
    order = pd.read_csv(root / "trials.csv")["image"].argsort()
    expected = np.load(root / "responses.npy")[order]
    np.testing.assert_allclose(read_matrix(path, "measured"), expected, 1e-6)
    for block in blocks:
        np.testing.assert_array_equal(read_matrix(path).iloc[block.rows.numpy()], block.predicted)
    lines = (tmp_path / manifest.MANIFEST_FILE_NAME).read_text().strip().splitlines()
    digests = dict(map(json.loads, lines))
    assert list(digests)[-1] == "metrics.json"
    for name in RESULT_FILES:
        assert digests[name] == hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()


def test_top_images_average_the_heldout_subjects_without_missing_values(tmp_path):
    trials, responses = write_data(tmp_path, n_repeats=2)
    is_first = trials["image"].duplicated()
    trials["subject"] = np.where(is_first, "a", "b")
    responses[::4, 0] = np.nan
    is_kept = is_first | (np.arange(len(trials)) % 3 > 0)
    save_data(tmp_path, trials[is_kept], responses[is_kept])
    run_dir = fit_pixels(tmp_path, tmp_path / "run").run_dir
    predicted, measured = (
        read_matrix(run_dir / "heldout.h5", name).T.groupby(lambda target: target[0]).mean().T
        for name in ("prediction", "measured")
    )
    assert predicted["b"].isna().any()
    table = read_top_images(run_dir / "top_images.h5")[0].set_index("image")
    for name, means in (("predicted_z", predicted), ("measured_z", measured)):
        expected = ((means - means.mean()) / measured.std(ddof=0)).mean(axis=1)
        np.testing.assert_allclose(table[name], expected[table.index], atol=1e-5)
        if name == "predicted_z":
            assert list(table.index) == list(expected.nlargest(5).index)
