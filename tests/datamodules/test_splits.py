"""Groups, predefined folds, and the splits that an evaluation inherits from a fit."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Trainer
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut

import ventralis
from datamodules import InputError, MeaningDataModule, ResponseDataModule
from encoders import MeaningEncoder
from numerics import fit_ridge
from numerics.design import DesignMatrix
from numerics.solver import RidgeSolver
from tests.helpers import (
    create_pixel_model,
    fit_pixels,
    read_folds,
    read_matrix,
    save_data,
    write_data,
)
from ventralis.studies.base import StudyContext
from ventralis.studies.compare import COMPARISON, Compare


def get_image_numbers(trials):
    return trials["image"].str.extract(r"(\d+)")[0].astype(int)


def load_data(root, **settings):
    data = ResponseDataModule(root, **settings)
    data.setup("fit")
    return data


@given(st.integers(0, 99), st.sampled_from([3, 20, 40]), st.booleans())
def test_left_out_groups_equal_scikit_learns_refits(seed, feature_count, has_missing):
    rng = np.random.default_rng(seed)
    x, y = rng.standard_normal((24, feature_count)), rng.standard_normal((24, 1))
    y += x[:, :1]
    y[:2] = np.nan if has_missing else y[:2]
    groups, weights, alphas = rng.integers(0, 6, 24), rng.uniform(0.5, 2, 24), [0.1, 3.0, 100.0]
    axes = DesignMatrix(torch.tensor(x)).compute_principal_axes(None, torch.tensor(weights))
    solver = RidgeSolver(axes, torch.tensor(alphas).double(), 1, groups=torch.tensor(groups))
    actual, rows = solver.solve(torch.tensor(y), with_residuals=True), slice(2 * has_missing, None)
    x, y, groups, weights = x[rows], y[rows, 0], groups[rows], weights[rows]
    expected = np.empty((len(alphas), len(y)))
    for index, alpha in enumerate(alphas):
        for train, test in LeaveOneGroupOut().split(x, y, groups):
            predicted = Ridge(alpha).fit(x[train], y[train], weights[train]).predict(x[test])
            expected[index, test] = (y[test] - predicted) * np.sqrt(weights[test])
    best = np.square(expected).sum(1).argmin()
    assert float(actual.alpha) == pytest.approx(alphas[best])
    np.testing.assert_allclose(actual.residuals[rows, 0], expected[best], atol=1e-5)


def test_groups_select_a_large_alpha_when_only_memorization_helps():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(20), 5)
    x = rng.standard_normal((20, 50))[groups] + 0.1 * rng.standard_normal((100, 50))
    y = rng.standard_normal((20, 30))[groups] + 0.1 * rng.standard_normal((100, 30))
    x, alphas = x.astype(np.float32), np.logspace(0, 5, 6)
    assert fit_ridge(x, y, alphas).alpha.max() <= 10
    assert fit_ridge(x, y, alphas, groups=groups).alpha.median() >= 1000


@pytest.mark.parametrize("source", ["trials.csv", "images.csv", "responses.csv"])
def test_a_group_stays_in_one_fold_so_that_near_copies_do_not_score(source, tmp_path):
    rng, concept = np.random.default_rng(0), np.repeat(np.arange(30), 4)
    pixels = rng.integers(20, 236, (30, 8, 8, 3))[concept] + rng.integers(-9, 9, (120, 8, 8, 3))
    trials = pd.DataFrame({"image": [f"{n}.png" for n in range(120)], "concept": concept})
    (tmp_path / "images").mkdir()
    for name, values in zip(trials["image"], pixels.astype(np.uint8), strict=True):
        Image.fromarray(values).save(tmp_path / "images" / name)
    responses = rng.standard_normal((30, 300))[concept] + rng.normal(0, 0.3, (120, 300))
    if source == "responses.csv":
        trials.join(pd.DataFrame(responses).add_prefix("v")).to_csv(tmp_path / source, index=False)
    else:
        save_data(tmp_path, trials[["image"]], responses)
        trials.to_csv(tmp_path / source, index=False)
    run_dir = tmp_path / "grouped"
    metrics = fit_pixels(tmp_path, run_dir, group_by="concept").metrics
    concept = trials.set_index("image")["concept"]
    assert (read_folds(run_dir / "heldout.h5").groupby(concept).nunique() == 1).all()
    assert set(concept[read_folds(run_dir / "validation.h5").index].value_counts()) == {4}
    assert metrics["n_targets"] == 300
    assert abs(metrics["mean_r"]) < 0.05
    # An alpha selected by leaving out single images would fit the noise of each concept.
    assert read_matrix(run_dir / "heldout.h5").std().mean() < 0.25
    if source == "trials.csv":
        assert fit_pixels(tmp_path).metrics["mean_r"] > 0.8
        fit_pixels(tmp_path, tmp_path / "other", create_pixel_model(alphas=[1]), group_by="concept")
        study = Compare([run_dir, tmp_path / "other"], n_resamples=200, by="target")
        result = study.run(StudyContext(Trainer(devices=1, logger=False), tmp_path))
        assert result.summary["n_groups"] == 30
        assert (result.tables[COMPARISON]["p"] < 0.05).mean() < 0.07


def test_sessions_and_runs_are_groups(tmp_path):
    trials, responses = write_data(tmp_path)
    numbers = get_image_numbers(trials)
    trials = trials.assign(session=numbers % 3, run=numbers % 2, block=np.arange(120) // 20)
    save_data(tmp_path, trials, responses + 5 * trials[["session"]].to_numpy())
    assert fit_pixels(tmp_path, group_by="session").metrics["mean_r"] > 0.9
    for column, expected in {
        "session": "Held out: 3 folds by seed 0, keeping 3 groups by 'session' whole",
        "run": "Held out: 5 folds by seed 0, keeping 6 groups by 'run' whole",
    }.items():
        assert expected in load_data(tmp_path, group_by=column).describe()
    for column, message in {"block": "leaves one group", "day": "no such column"}.items():
        with pytest.raises(InputError, match=message):
            load_data(tmp_path, group_by=column)


def test_a_fold_column_defines_the_folds(tmp_path):
    trials, responses = write_data(tmp_path)
    numbers = get_image_numbers(trials)
    trials = trials.assign(Fold=np.array([10, 2, -1, 1])[numbers % 4], half=numbers > 30)
    save_data(tmp_path, trials, responses)
    result = fit_pixels(tmp_path, tmp_path / "run")
    expected = trials.groupby("image")["Fold"].first().map({1: 0, 2: 1, 10: 2}).dropna()
    assert read_folds(result.run_dir / "heldout.h5").to_dict() == expected.to_dict()
    assert result.metrics["fold_source"] == "3 folds from the 'fold' column"
    with pytest.raises(InputError, match="separates them"):
        load_data(tmp_path, group_by="half")
    for message, column in {
        "have the folds": np.arange(120) % 7,
        "is empty for": trials["Fold"].mask(numbers == 7),
        "at least two folds": 1,
    }.items():
        save_data(tmp_path, trials.assign(Fold=column), responses)
        with pytest.raises(InputError, match=message):
            load_data(tmp_path)


def test_an_evaluation_uses_the_split_table_of_the_fit(tmp_path):
    root, run_dir = tmp_path / "data", tmp_path / "fit"
    write_data(root)
    splits = ["train"] * 30 + ["val"] * 6 + ["test"] * 9 + ["unused"] * 5  # 10 are not listed.
    table = pd.DataFrame({"image": [f"img{n + 1}.png" for n in range(50)], "split": splits})
    table.to_csv(root / "splits.csv", index=False)
    fit_pixels(root, run_dir, splits=root / "splits.csv")
    root = shutil.move(root, tmp_path / "moved")

    result = ventralis.evaluate(run_dir, root, tmp_path / "test")
    assert set(read_matrix(result.run_dir / "heldout.h5").index) == set(table["image"][36:45])
    assert result.metrics["left_out"]["images"]["marked_unused"] == 15
    with pytest.raises(InputError, match="trained on all 6 images"):
        ventralis.evaluate(run_dir, root, stage="validate")

    write_data(tmp_path / "new", seed=1)  # Other images with the same names
    (root / "splits.csv").unlink()
    assert ventralis.evaluate(run_dir, tmp_path / "new").metrics["n_images"] == 60
    with pytest.raises(InputError, match=r"Set `data\.splits`"):
        ventralis.evaluate(run_dir, root)
    table.assign(split=table["split"].replace("unused", "test")).to_csv(root / "other.csv")
    data = ResponseDataModule(root, splits=root / "other.csv")
    assert ventralis.evaluate(run_dir, data).metrics["n_images"] == 14


def test_a_meaning_evaluation_reads_the_maps_and_labels_of_the_fit(tmp_path):
    root, maps, labels = tmp_path / "data", tmp_path / "maps", tmp_path / "labels.csv"
    rng, names = np.random.default_rng(0), list("abcdefgh")
    for directory in (root / "images", maps):
        directory.mkdir(parents=True)
    for name in names:
        pixels = rng.integers(0, 256, (48, 64, 3), np.uint8)
        Image.fromarray(pixels).save(root / f"images/{name}.png")
        np.save(maps / f"{name}.npy", pixels.mean(2))
    table = pd.DataFrame({"scene": names, "category": "indoor"})
    table.to_csv(root / "scenes.csv", index=False)
    table.assign(category="other", split=["train"] * 6 + ["test"] * 2).to_csv(labels, index=False)
    model = MeaningEncoder([{"name": "pixels", "size_px": 4}], patch_px=24)
    ventralis.fit(model, MeaningDataModule(root, maps=maps, labels=labels), tmp_path / "fit")
    result = ventralis.evaluate(tmp_path / "fit", root)
    assert result.metrics["left_out"]["images"] == {"marked_train": 6}
    assert list(result.scores["category"]) == ["other"] * 2


def test_a_split_table_may_name_a_copy_and_label_columns_are_listed(tmp_path):
    trials, responses = write_data(tmp_path, n_images=30)
    Image.open(tmp_path / "images/img1.png").save(tmp_path / "images/z.bmp")
    trials.loc[(trials["image"] == "img1.png").idxmax(), "image"] = "z.bmp"
    save_data(tmp_path, trials.assign(rt=0.5), responses)
    (tmp_path / "images.csv").write_text("file,license\nimg1.png,CC0\n")  # An unrelated table
    path = tmp_path / "splits.csv"
    table = pd.DataFrame({"image": trials["image"].unique(), "split": "train"})
    table.to_csv(path, index=False)
    data = load_data(tmp_path, splits=path)
    assert len(data.stimuli) == 30
    assert "Label columns: rt" in data.describe()
    table.loc[table["image"] == "z.bmp", "split"] = "test"
    table.to_csv(path, index=False)
    with pytest.raises(InputError, match="Give both one split"):
        load_data(tmp_path, splits=path)
