"""Several ranks give the results of one process, with sizes that the world size does not divide."""

import numpy as np
import pandas as pd
import pytest

from tests.helpers import (
    build_fit_args,
    fit_pixels,
    read_matrix,
    read_scores,
    run_cli,
    run_cli_process,
    save_data,
    write_data,
)

pytestmark = [pytest.mark.distributed, pytest.mark.subprocess]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Subjects of 7 and 2 targets, with missing values; 7 test images, including an outlier."""
    root = tmp_path_factory.mktemp("distributed")
    trials, responses = write_data(root, n_images=53, n_targets=7, n_repeats=5, noise_sd=1)
    trials["subject"] = np.where(np.arange(len(trials)) % 2, "a", "b")
    test_images = [f"img{index}.png" for index in range(1, 8)]
    trials["split"] = np.where(trials.image.isin(test_images), "test", "train")
    responses[trials.image == "img1.png"] += 30
    responses[::2, 5] = responses[::3, 0] = responses[::5, 6] = np.nan
    save_data(root, trials, responses)
    targets = pd.DataFrame({"subject": list("aaaaaaabb"), "target": list("tuvwxyztu")})
    targets.to_csv(root / "targets.csv", index=False)
    return root


def assert_runs_match(actual, expected, file_name):
    matrices = read_matrix(actual / file_name), read_matrix(expected / file_name)
    pd.testing.assert_frame_equal(*matrices, atol=1e-5)
    if file_name == "heldout.h5":
        pd.testing.assert_frame_equal(read_scores(actual), read_scores(expected), atol=1e-5)


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.usefixtures("empty_cache")
def test_fit_test_and_predict_match_one_process(root, tmp_path, world_size):
    distributed_fit = tmp_path / "distributed_fit"
    run_cli_process(*build_fit_args(root, distributed_fit), n_ranks=world_size)
    single_fit = fit_pixels(root, tmp_path / "single_fit").run_dir
    assert_runs_match(distributed_fit, single_fit, "heldout.h5")
    for file_name, args in {
        # On 3 ranks the batches have 6, 1 and 0 images.
        "heldout.h5": ["test", "--data.root", root, "--data.batch_size=6"],
        "predictions.h5": ["predict", "--images", root / "images"],
    }.items():
        expected, actual = tmp_path / f"single_{args[0]}", tmp_path / f"distributed_{args[0]}"
        run_cli(*args, "--ckpt_path", single_fit, "--run_dir", expected)
        flags = "--ckpt_path", distributed_fit, "--run_dir", actual
        run_cli_process(*args, *flags, n_ranks=world_size)
        assert_runs_match(actual, expected, file_name)
    assert len(read_matrix(tmp_path / "distributed_test" / "heldout.h5")) == 7


@pytest.mark.cpu_only
def test_spawned_ranks_create_one_run_directory(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--trainer.devices=2", "--trainer.strategy=ddp_spawn"
    run_cli_process(*build_fit_args(root, "null", *flags))
    (spawned_fit,) = (tmp_path / "runs").iterdir()
    assert_runs_match(spawned_fit, fit_pixels(root, tmp_path / "single").run_dir, "heldout.h5")
