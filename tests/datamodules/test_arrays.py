"""`ArrayDataModule`: planted signal, noise, leakage, the table layout's numbers and bad input."""

import pickle
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import ventralis
from datamodules import ArrayDataModule, InputError, ResponseDataModule
from datamodules.io.feature_files import write_feature_file
from encoders import RidgeEncoder
from tests.helpers import create_pixel_model, save_data, write_data

RNG = np.random.default_rng(0)
FEATURES = RNG.standard_normal((60, 10))
RESPONSES = FEATURES[:, :4] + 0.1 * RNG.standard_normal((60, 4))
PIXELS = RNG.integers(0, 256, (60, 4, 4, 3), np.uint8)
NAMES = [f"image{index}" for index in range(60)]


def fit_ridge(*args, model=None, **kwargs):
    return ventralis.fit(model or RidgeEncoder(), ArrayDataModule(*args, **kwargs), verbose=False)


def load_data(*args, **kwargs):
    data = ArrayDataModule(*args, **kwargs)
    data.setup("fit")
    return data


@pytest.fixture(scope="module")
def fitted():
    return fit_ridge(RESPONSES[:40], {"signal": FEATURES[:40]})


def test_a_planted_signal_is_found_in_its_band():
    noise = np.random.default_rng(1).standard_normal((60, 3, 5))
    result = fit_ridge(RESPONSES, {"noise": noise, "signal": FEATURES})
    assert result.scores["r"].min() > 0.95
    assert result.metrics["n_images"] == 60


@pytest.mark.parametrize("identity", ["features", "rounded features", "names", "pixels"])
def test_repeats_stay_in_one_fold_so_that_noise_scores_zero(identity):
    """Each image has a reliable response that its features can only memorize."""
    rng = np.random.default_rng(2)
    shown = rng.permutation(np.repeat(np.arange(60), 3))
    responses = rng.standard_normal((60, 200))[shown] + rng.normal(0, 0.3, (180, 200))
    features = rng.standard_normal((60, 300))[shown]
    if identity != "features":
        features += rng.normal(0, 1e-5, features.shape)
    options = {"names": {"trials": shown}, "pixels": {"images": PIXELS[shown]}}.get(identity, {})
    metrics = fit_ridge(responses, {"band": features}, **options).metrics
    assert metrics["n_images"] == 60
    assert abs(metrics["mean_r"]) < 0.04
    assert metrics["mean_ceiling_r"] > 0.9


def test_the_description_says_how_repeats_were_identified():
    shown = np.tile(np.arange(30), 2)
    data = load_data(RESPONSES, {"band": FEATURES[shown]})
    assert data.names == [str(row) for row in range(30)]
    assert "identical features are repeats of one image" in "\n".join(data.describe())
    named = load_data(RESPONSES, {"band": FEATURES[shown]}, trials=NAMES)
    assert len({stimulus.digest for stimulus in named.stimuli}) == 60
    assert "60 images have the same features" in "\n".join(named.describe())
    copies = load_data(RESPONSES, images=PIXELS[shown], trials=NAMES)
    assert len(copies.stimuli) == len(copies.left_out["copy_of_another"]) == 30


def test_close_values_of_a_single_feature_are_distinct_images():
    values = np.random.default_rng(0).permutation(2000) ** 3 / 1e9
    assert len(load_data(values, {"contrast": values}).stimuli) == 2000


@pytest.mark.parametrize(
    "features",
    [
        FEATURES * 1e-30,
        FEATURES * 1e30,
        FEATURES + 1e4,
        np.c_[FEATURES * 1e-4, np.arange(60) % 2 * 1e5, np.full(60, 1e9)],
        np.r_[FEATURES[1:], np.full((1, 10), 1e9)],
        np.eye(60),
    ],
    ids=["small", "large", "offset", "mixed units", "outlier", "one-hot"],
)
def test_distinct_rows_are_distinct_images_in_any_units(features):
    assert len(load_data(RESPONSES, {"band": features}).stimuli) == 60


@pytest.mark.parametrize("form", ["directory", "arrays", "paths"])
def test_the_scores_equal_those_of_the_table_layout(tmp_path, form):
    trials, responses = write_data(tmp_path, n_images=40, n_repeats=4, n_targets=3)
    numbers = trials["image"].factorize()[0]
    trials = trials.assign(
        Subject=np.where(trials.groupby("image").cumcount() < 2, "a", "b"),
        session=np.arange(160) // 40,
        concept=numbers // 2,
        split=np.where(numbers < 6, "test", "train"),
    )
    responses += trials[["session"]].to_numpy()
    responses[::9, 1] = np.nan
    targets = pd.DataFrame({"target": ["x", "y", "z"], "roi": ["V1", "v1", "V4"]})
    features = np.random.default_rng(0).standard_normal((40, 5))
    save_data(tmp_path, trials, responses)
    targets.to_csv(tmp_path / "targets.csv", index=False)
    write_feature_file(tmp_path / "features/band.npz", trials["image"].unique(), features)
    paths = [tmp_path / "images" / name for name in trials["image"]]
    images = {
        "directory": tmp_path / "images",
        "arrays": np.stack([Image.open(path) for path in paths]),
        "paths": paths,
    }[form]
    if form == "paths":
        trials = trials.drop(columns="image")
    options = {"group_by": "concept", "folds": 4, "seed": 3}
    arrays = ArrayDataModule(
        responses, {"band": features[numbers]}, images, trials, targets, **options
    )
    actual, expected = (
        ventralis.fit(create_pixel_model(), data, verbose=False)
        for data in (arrays, ResponseDataModule(tmp_path, **options))
    )
    pd.testing.assert_frame_equal(actual.scores, expected.scores)
    assert actual.metrics["left_out"] == expected.metrics["left_out"]
    assert ventralis.evaluate(expected.model, arrays).metrics["n_images"] == 6


def test_evaluate_excludes_training_rows_at_any_position(fitted):
    result = ventralis.evaluate(
        fitted.model, ArrayDataModule(RESPONSES[::-1], {"signal": FEATURES[::-1]})
    )
    assert result.metrics["n_images"] == 20
    assert result.metrics["left_out"]["images"] == {"trained_on": 40}
    assert result.metrics["mean_r"] > 0.95


@pytest.mark.parametrize("stage_with_images", ["fit", "test"])
@pytest.mark.parametrize("has_shared_features", [False, True])
def test_training_rows_are_recognized_with_or_without_their_images(
    stage_with_images, has_shared_features
):
    features = FEATURES[np.arange(60) % 10] if has_shared_features else FEATURES

    def create_data(stage, rows):
        images = PIXELS[rows] if stage == stage_with_images else None
        names = NAMES[rows] if has_shared_features else None
        return ArrayDataModule(RESPONSES[rows], {"band": features[rows]}, images, names)

    model = ventralis.fit(RidgeEncoder(), create_data("fit", slice(40)), verbose=False).model
    metrics = ventralis.evaluate(model, create_data("test", slice(None, None, -1))).metrics
    assert (metrics["n_images"], metrics["left_out"]["images"]) == (20, {"trained_on": 40})


def test_new_images_with_the_features_of_training_images_are_scored():
    data = load_data(RESPONSES[:30], {"band": FEATURES[:30]}, PIXELS[:30])
    new_data = ArrayDataModule(RESPONSES[30:], {"band": FEATURES[:30]}, PIXELS[30:])
    new_data.load("test", data.get_identities(data.split.trainable))
    assert len(new_data.stimuli) == 30


def test_later_changes_to_a_dataframe_do_not_change_the_data():
    frame = pd.DataFrame(RESPONSES)
    data = ArrayDataModule(frame, {"band": FEATURES})
    frame.iloc[0, 0] = 3.0
    data.setup("fit")
    np.testing.assert_allclose(data.recording.subjects[0].responses, RESPONSES)


def test_a_saved_run_evaluates_and_predicts(tmp_path):
    trials = {"split": ["train"] * 45 + ["test"] * 15}
    data = ArrayDataModule(RESPONSES, {"signal": FEATURES}, trials=trials)
    ventralis.fit(RidgeEncoder(), data, tmp_path / "run", ensemble=2)
    assert ventralis.evaluate(tmp_path / "run", data).metrics["n_images"] == 15
    expected = ventralis.predict(tmp_path / "run", features={"signal": FEATURES})
    pd.testing.assert_frame_equal(ventralis.predict(tmp_path / "run", data), expected)
    assert np.abs(expected.to_numpy() - RESPONSES).mean() < 0.3


def test_a_name_that_shared_its_features_is_recognized_in_a_subset():
    features = FEATURES[np.tile(np.arange(30), 2)]
    data = load_data(RESPONSES, {"band": features}, trials=NAMES)
    trained_on = data.get_identities(torch.ones(60, dtype=torch.bool))
    subset = ArrayDataModule(RESPONSES[:30], {"band": features[:30]}, trials=NAMES[:30])
    with pytest.raises(InputError, match="trained on all 30 images"):
        subset.load("test", trained_on)


@pytest.mark.parametrize(
    "convert",
    [
        lambda array: torch.tensor(array, requires_grad=True),
        lambda array: list(torch.tensor(array)),
        lambda array: pd.DataFrame(array).convert_dtypes(),
        np.asfortranarray,
        np.ndarray.tolist,
    ],
)
def test_other_array_types_give_the_same_data(convert):
    expected = load_data(RESPONSES, {"band": FEATURES})
    actual = pickle.loads(pickle.dumps(load_data(convert(RESPONSES), {"band": convert(FEATURES)})))
    assert actual.compute_fingerprint() == expected.compute_fingerprint()


def test_targets_are_named_by_columns_and_joined_by_name():
    frame = pd.DataFrame(RESPONSES, columns=list("abcd"))

    def get_subject(responses, **options):
        return load_data(responses, {"band": FEATURES}, **options).recording.subjects[0]

    assert list(get_subject(frame).targets["target"]) == list("abcd")
    assert list(get_subject(frame["c"]).targets["target"]) == ["c"]
    assert list(get_subject(RESPONSES[:, 0], targets=["x"]).targets["target"]) == ["x"]
    subject = get_subject(frame, targets={"target": list("dcba"), "roi": ["V1"] * 4})
    np.testing.assert_allclose(subject.responses, RESPONSES[:, ::-1])


def test_masked_responses_are_missing():
    data = load_data(np.ma.masked_greater(RESPONSES, 1.5), {"band": FEATURES})
    np.testing.assert_array_equal(data.recording.subjects[0].responses.isnan(), RESPONSES > 1.5)


def test_a_fit_neither_modifies_nor_saves_the_arrays():
    trials = pd.DataFrame({"session": np.arange(60) % 2})
    arguments = (
        RESPONSES.astype(np.float32),
        {"band": torch.tensor(FEATURES).float()},
        PIXELS,
        trials,
    )
    before, data = deepcopy(arguments), ArrayDataModule(*arguments)
    ventralis.fit(create_pixel_model(), data, verbose=False)
    torch.testing.assert_close(arguments[:3], before[:3], rtol=0, atol=0)
    pd.testing.assert_frame_equal(trials, before[3])
    assert not {"responses", "features", "images", "trials", "targets"} & set(data.hparams)


def test_a_backbone_needs_images():
    with pytest.raises(InputError, match="`images`"):
        fit_ridge(RESPONSES, {"band": FEATURES}, model=create_pixel_model())


def test_a_directory_without_names_needs_an_unambiguous_order(tmp_path):
    for index, pixels in enumerate(PIXELS[:20]):
        Image.fromarray(pixels).save(tmp_path / f"{index:02}.png")
    assert load_data(RESPONSES[:20], images=tmp_path).names[2] == "02.png"
    (tmp_path / "02.png").rename(tmp_path / "2.png")
    with pytest.raises(InputError, match="sort differently"):
        ArrayDataModule(RESPONSES[:20], images=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": None}, "Both `features` and `images` are missing"),
        ({"features": FEATURES}, "must map band names"),
        ({"features": {"a": FEATURES[:30]}}, r"\(60, 4\), but `features\['a'\]` has 30 rows"),
        ({"features": {"a": FEATURES, "b": FEATURES.T}}, "'a' has 60, 'b' has 10"),
        ({"features": {"a": np.where(np.eye(60, 2, -7), np.nan, 1)}}, "NaN.* row 7, row 8"),
        ({"responses": RESPONSES.T}, r"shape \(4, 60\)"),
        ({"responses": RESPONSES.reshape(60, 2, 2)}, r"must be \(n_trials, n_targets\)"),
        ({"responses": np.where(np.eye(60, 4), np.inf, RESPONSES)}, "infinite"),
        ({"responses": np.where(np.eye(60, 4), -999, RESPONSES)}, "`responses`, row 0.*-999"),
        ({"responses": np.full((60, 4), np.nan)}, "are missing"),
        ({"responses": pd.DataFrame({"v": 1.0, "Session": range(60)})}, "label columns Session"),
        ({"responses": pd.DataFrame(RESPONSES, columns=list("abca"))}, "'a' is listed twice"),
        ({"responses": pd.DataFrame({"a": RESPONSES[:, 0]}), "targets": ["b"]}, "Check a, b"),
        ({"targets": ["a", "b"]}, "4 columns but `targets` lists 2"),
        ({"targets": {"roi": list("abcd")}}, "needs a column called 'target'"),
        ({"images": PIXELS[:30]}, "`images` has 30 rows"),
        ({"images": PIXELS, "trials": ["a"] * 60}, "both named 'a', but have different pixels"),
        ({"images": PIXELS[[0] * 60]}, "Rows 0 and 1 are trials of the image '0'"),
        ({"trials": NAMES[:59]}, "`trials` has 59 rows"),
        ({"trials": NAMES[:30] * 2}, r"Rows 0 and 30 .*'image0', but differ in `features\['a'\]`"),
        ({"trials": [None, *NAMES[1:]]}, "`trials`, row 0: 'image' is empty"),
        ({"trials": "trials.csv"}, "must be a DataFrame"),
        ({"trials": np.ones((60, 2))}, "must be a DataFrame"),
        ({"trials": {"split": ["dev"] * 60}}, "row 0: the split is 'dev'"),
        ({"group_by": "concept"}, "no such column"),
        (
            {
                "responses": pd.DataFrame(RESPONSES, NAMES),
                "features": {"a": pd.DataFrame(FEATURES, NAMES[::-1])},
            },
            "same index labels in different orders",
        ),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        load_data(**{"responses": RESPONSES, "features": {"a": FEATURES}} | arguments)
