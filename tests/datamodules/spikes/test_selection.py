"""Unit selection, and rapid stimulus presentation."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats

from datamodules import InputError
from datamodules.spikes import Windows
from datamodules.spikes.selection import compute_rank_p
from tests.helpers import read_scores, run_fit_command, save_data
from tests.spikes import (
    PAPER_DATA,
    fit_spikes,
    get_units,
    load_spikes,
    read_arrays,
    run_layer_study,
    write_rapid_recording,
)


@pytest.mark.parametrize("interval_ms", [100, 200])
@pytest.mark.parametrize("layout", ["phy", "table", "table without onsets"])
def test_rapid_presentation_keeps_the_responsive_units_and_warns(tmp_path, layout, interval_ms):
    write_rapid_recording(tmp_path, layout, interval_ms)
    data = load_spikes(tmp_path, select_units=True)
    assert list(get_units(data).index) == list("012345")
    if layout != "table without onsets":
        assert data.overlap_warning in data.describe()
        assert f"end after {interval_ms} ms overlap the next image" in data.overlap_warning
        assert f"start before {250 - interval_ms} ms" in data.overlap_warning


def test_a_rapid_recording_is_fitted_and_its_outputs_name_the_overlap(tmp_path):
    write_rapid_recording(tmp_path, "phy", 100)
    run_dir = run_fit_command(tmp_path, tmp_path / "fit", "--data=datamodules.SpikeDataModule")
    assert read_scores(run_dir).mean_rate_r[:6].mean() > 0.5
    assert "onsets are 100 ms apart" in (run_dir / "report.html").read_text(encoding="utf-8")
    result = run_layer_study(tmp_path, preceding=[])
    assert result.summary["overlap_warning"] in result.lines


def test_a_fixed_order_rejects_windows_that_contain_the_next_response(tmp_path):
    write_rapid_recording(tmp_path, "phy", 100, is_shuffled=False)
    with pytest.raises(InputError, match=r"fixed order.*at most 150"):
        load_spikes(tmp_path)
    for windows in (Windows(last_end_ms=150, mean_end_ms=150), {"allow_overlap": True}):
        assert "order is fixed" in load_spikes(tmp_path, windows=windows).overlap_warning


def test_selection_follows_a_late_mean_window(tmp_path):
    write_rapid_recording(tmp_path, "phy", 1000)
    onsets = pd.read_csv(tmp_path / "onsets.csv")
    onsets.assign(onset_s=onsets.onset_s - 0.25).to_csv(tmp_path / "onsets.csv")
    data = load_spikes(
        tmp_path, select_units=True, windows=Windows(mean_start_ms=300, mean_end_ms=600)
    )
    assert list(get_units(data).index) == list("012345")


def test_rank_tests_equal_scipy_with_ties_and_missing_values():
    rng = np.random.default_rng(0)
    values, groups = rng.poisson(2, (60, 8)).astype(float), np.arange(60) % 3
    values[rng.random(values.shape) < 0.2] = np.nan
    values[groups == 2, 0] = np.nan
    actual, samples = compute_rank_p(values, groups), [values[groups == n] for n in range(3)]
    expected = stats.kruskal(*(sample[:, 1:] for sample in samples), nan_policy="omit").pvalue
    np.testing.assert_allclose(actual[1:], expected)
    pair = samples[0][:, 0], samples[1][:, 0]
    expected = stats.mannwhitneyu(*pair, use_continuity=False, nan_policy="omit").pvalue
    assert actual[0] == pytest.approx(expected)


def write_noise_with_visible_categories(root, unit_count):
    """Write 80 images whose color reveals their category, and units that are independent of it."""
    rng = np.random.default_rng(0)
    (root / "images").mkdir(parents=True)
    for number in range(80):
        pixels = rng.integers(20, size=(8, 8, 3)) + 200 * (np.arange(3) == number % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"images/{number}.png")
    images = np.tile(np.arange(80), 2)
    trials = pd.DataFrame({"image": [f"{number}.png" for number in images], "category": images % 2})
    save_data(root, trials, rng.poisson(1.0, (160, unit_count)))


def test_selected_noise_units_score_zero_in_a_fit_and_in_the_study(tmp_path):
    write_noise_with_visible_categories(tmp_path, 10_000)
    metrics = fit_spikes(tmp_path, tmp_path / "fit", **PAPER_DATA).metrics
    assert metrics["n_scored"] > 300
    heldout = read_arrays(tmp_path / "fit/heldout.h5")
    predicted, measured, fold = (heldout[name] for name in ("prediction", "measured", "fold"))
    r = [stats.pearsonr(predicted[fold == n], measured[fold == n]).statistic for n in range(8)]
    assert abs(np.nanmean(r, 0).mean()) < 0.03
    assert abs(metrics["mean_r"]) < 0.03
    assert run_layer_study(tmp_path).tables["layers.csv"].r.abs().max() < 0.03
