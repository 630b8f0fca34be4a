"""Continuous signals in NWB files, and baseline subtraction."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from pynwb import TimeSeries
from pynwb.ecephys import ElectricalSeries
from scipy import stats

import ventralis
from datamodules import InputError, SpikeDataModule
from datamodules.readers.spikes import nwb_signals
from datamodules.simulators import Simulation
from datamodules.simulators.spike_files import simulate_nwb
from datamodules.spikes import NwbSettings, Windows
from datamodules.spikes.selection import compute_friedman_p
from encoders import TrajectoryEncoder
from tests.helpers import read_metrics, run_cli, run_fit_command, write_data, write_images
from tests.spikes import (
    BIN_START_MS,
    PIXELS,
    create_nwb,
    fit_spikes,
    get_rates,
    get_units,
    load_spikes,
    run_layer_study,
    save_binned,
    save_nwb,
    write_binned_counts,
    write_rapid_recording,
)

RATE_HZ, START_S, BASELINE_MS = 1017.25, 3.2, (-100, 0)
LEVELS = np.random.default_rng(0).integers(0, 2**15, (12000, 3), np.int16)
TIMES_S = START_S + np.arange(len(LEVELS)) / RATE_HZ
ONSETS_S = 4.0 + 0.9003 * np.arange(12)


def write_session(root, invalid_s=None, **series_arguments):
    """Write a series for each entry of `series_arguments`, and a trial for each of 12 images."""
    nwb, names = create_nwb(), write_images(root / "images", 12)[0]
    group = nwb.create_electrode_group("array", "array", "", nwb.create_device("array"))
    for electrode_id, area in {11: "V1", 12: "V4", 13: "OFC", 14: "IT"}.items():
        nwb.add_electrode(id=electrode_id, group=group, location=area, imp=float(electrode_id))
    nwb.add_trial_column("image", "image")
    for onset_s, name in zip(ONSETS_S, names, strict=True):
        nwb.add_trial(onset_s, onset_s + 0.2, image=name)
    if invalid_s:
        nwb.add_invalid_time_interval(*invalid_s)
    for name, arguments in series_arguments.items():
        timing = {} if "timestamps" in arguments else {"rate": RATE_HZ, "starting_time": START_S}
        arguments = {"name": name, "data": LEVELS} | timing | arguments
        if "unit" in arguments:
            nwb.add_acquisition(TimeSeries(**arguments))
        else:
            region = nwb.create_electrode_table_region([3, 0, 1], "channels")
            nwb.add_acquisition(ElectricalSeries(electrodes=region, **arguments))
    save_nwb(nwb, root / "session.nwb")


def compute_means(data, values, spans):
    """Return (n_images, n_channels, n_spans) means of the samples that a mask selects."""
    means = []
    for name in data.names:
        times_ms = 1000 * (TIMES_S - ONSETS_S[int(name[3:-4]) - 1])
        masks = ((times_ms >= start - 1e-6) & (times_ms < end - 1e-6) for start, end in spans)
        means.append([values[mask].mean(0) for mask in masks])
    return np.swapaxes(means, 1, 2)


@pytest.mark.parametrize("timing", [{}, {"timestamps": TIMES_S}], ids=["rate", "timestamps"])
def test_an_electrical_series_gives_its_window_means_in_volts(tmp_path, monkeypatch, timing):
    monkeypatch.setattr(nwb_signals, "_BLOCK_VALUE_COUNT", 9000)
    gains = [1.0, 2.0, 0.5]
    scaling = {"conversion": 1e-8, "channel_conversion": gains, "offset": -1e-5}
    write_session(tmp_path, LFP={"data": -LEVELS}, MUAe=scaling | timing)
    data, volts = load_spikes(tmp_path), LEVELS * 1e-8 * gains - 1e-5
    expected = compute_means(data, volts, Windows().spans)
    np.testing.assert_allclose(get_rates(data), expected, rtol=1e-6)
    assert get_units(data).roi.to_dict() == {"14": "IT", "11": "V1", "12": "V4"}
    assert (data.signal, data.has_true_zero) == ("continuous", False)
    assert "Responses are in volts" in data.describe()
    data = load_spikes(tmp_path, baseline_ms=BASELINE_MS, units="imp < 13")
    expected -= compute_means(data, volts, [BASELINE_MS])
    np.testing.assert_allclose(get_rates(data), expected[:, 1:], atol=1e-10)


def test_gaps_nan_and_invalid_times_are_missing(tmp_path):
    values = LEVELS.astype(np.float32)
    values[TIMES_S.searchsorted(ONSETS_S[0] + 0.005), 1] = np.nan
    is_kept = (ONSETS_S[1] + 0.24 > TIMES_S) | (ONSETS_S[1] + 0.5 < TIMES_S)
    series = {"data": values[is_kept], "timestamps": TIMES_S[is_kept], "unit": "z"}
    write_session(tmp_path, (ONSETS_S[2] - 0.1, ONSETS_S[2] + 0.015), mua=series)
    data = load_spikes(tmp_path)
    expected = compute_means(data, values, Windows().spans)
    expected[data.names.index("img2.png"), :, -2:] = np.nan
    expected[data.names.index("img3.png"), :, :2] = np.nan
    np.testing.assert_allclose(get_rates(data), expected, rtol=1e-5)
    assert (list(get_units(data).index), data.response_unit.name) == (["0", "1", "2"], "z")


@pytest.mark.slow
def test_the_series_is_selected_by_name_and_checked(tmp_path):
    def load_series(name, **settings):
        return load_spikes(tmp_path, nwb=NwbSettings(name), **settings)

    write_session(
        tmp_path,
        array1={},
        array2={},
        counts={"data": np.ones(len(LEVELS)), "unit": "spikes"},
        late={"starting_time": 100.0},
        slow={"rate": 10.0},
        transposed={"data": LEVELS[:, :2]},
    )
    assert list(get_units(load_series("array*")).index[2:4]) == ["array1:12", "array2:14"]
    rates = get_rates(load_series("acquisition/counts", signal="counts"))
    torch.testing.assert_close(rates, torch.full((12, 1, 22), RATE_HZ))
    for name, message in {
        None: "no single series of multi-unit activity. It has /acquisition/array1",
        "MUA": "no series 'MUA'",
        "*/[ac][ro]*": r"have the units \['spikes', 'volts'\]",
        "late": "outside the recording.*samples from 100",
        "slow": "a sample every 100 ms",
        "transposed": "3 values in 'electrodes'",
    }.items():
        with pytest.raises(InputError, match=message):
            load_series(name)


def test_a_series_of_another_name_is_read_only_on_request(tmp_path):
    write_session(tmp_path, envelope={})
    with pytest.raises(InputError, match=r"It has /acquisition/envelope\. Set `data\.nwb\.series`"):
        load_spikes(tmp_path)
    assert len(get_units(load_spikes(tmp_path, signal="continuous"))) == 3


def write_drifting_signal(root, image_indices, channel_count, gain, drift_sd=1.0):
    """Write white noise on a random walk over trials; `gain` scales each channel's tuning."""
    rng, (names, colors) = np.random.default_rng(0), write_images(root / "images", 40)
    values = rng.standard_normal((len(image_indices), channel_count, len(BIN_START_MS)))
    values += drift_sd * rng.standard_normal((*values.shape[:2], 1)).cumsum(0)
    tuning = colors[image_indices][:, np.arange(channel_count) % 12, None]
    values += gain * tuning * (BIN_START_MS >= 50)
    save_binned(root, pd.DataFrame({"image": np.take(names, image_indices)}), values)
    return values


def test_a_baseline_recovers_tuning_under_drift_and_evaluation_inherits_it(tmp_path):
    write_drifting_signal(tmp_path, np.tile(np.arange(40), 4), 6, gain=1)
    splits = {
        "image": [f"img{n + 1}.png" for n in range(40)],
        "split": ["train"] * 32 + ["test"] * 8,
    }
    pd.DataFrame(splits).to_csv(tmp_path / "splits.csv")
    settings = {"signal": "continuous", "splits": tmp_path / "splits.csv"}
    assert fit_spikes(tmp_path, **settings).metrics["mean_rate_r"] < 0.5
    result = fit_spikes(tmp_path, baseline_ms=BASELINE_MS, **settings)
    assert result.metrics["mean_rate_r"] > 0.85
    assert ventralis.evaluate(result.model, SpikeDataModule(tmp_path)).metrics["mean_rate_r"] > 0.85


def test_a_baseline_keeps_noise_out_of_the_ceiling_and_the_selection(tmp_path):
    # Drift makes the successive repeats of an image agree.
    values = write_drifting_signal(tmp_path, np.arange(40).repeat(4), 300, gain=0)
    assert load_spikes(tmp_path, signal="continuous").ceiling_r.nanmean() > 0.9
    settings = {"signal": "continuous", "baseline_ms": (-150, 0)}
    data = load_spikes(tmp_path, **settings)
    single_trials = values[..., 20:].mean(2) - values[..., :15].mean(2)
    halves = (single_trials.reshape(40, 4, -1)[:, first::2].mean(1) for first in (0, 1))
    r = stats.pearsonr(*halves).statistic
    assert abs(r.mean()) < 0.03
    ceiling_r = data.ceiling_r.view(300, 22)[r > 0, -1]
    np.testing.assert_allclose(ceiling_r, np.sqrt(2 * r[r > 0] / (1 + r[r > 0])), atol=1e-3)
    values[:, :20, 20:] += 0.3
    np.save(tmp_path / "responses.npy", values)
    kept = get_units(load_spikes(tmp_path, select_units=True, **settings)).index.astype(int)
    assert (kept < 20).sum() == 20
    assert 0.02 < (kept >= 20).sum() / 280 < 0.1


def test_friedman_p_equals_scipy():
    periods = np.random.default_rng(0).poisson(2, (4, 30, 3)).astype(float)
    expected = stats.friedmanchisquare(*periods[:, 1:]).pvalue
    periods[2, 0] = np.nan
    np.testing.assert_allclose(compute_friedman_p(periods), expected)


def test_invalid_uses_of_a_baseline_are_rejected(tmp_path):
    write_data(tmp_path / "static")
    with pytest.raises(InputError, match="needs a time axis"):
        load_spikes(tmp_path / "static", baseline_ms=BASELINE_MS)
    write_binned_counts(tmp_path)
    for baseline_ms in ([0, -100], [-0.1, 0], [0, 100], [-100], [-np.inf, 0]):
        with pytest.raises(InputError, match="must be a start and an end in ms"):
            SpikeDataModule(baseline_ms=baseline_ms)
    with pytest.raises(InputError, match=r"window from -200 to 0 ms.*`data.baseline_ms`"):
        load_spikes(tmp_path, baseline_ms=(-200, 0))
    data = load_spikes(tmp_path, baseline_ms=BASELINE_MS)
    assert not data.has_true_zero
    with pytest.raises(InputError, match="noise of the subtracted baseline"):
        data.get_preceding_rates()


def test_a_baseline_may_not_hold_the_response_to_a_fixed_predecessor(tmp_path):
    write_rapid_recording(tmp_path, "phy", 300)
    assert "baseline can hold" in load_spikes(tmp_path, baseline_ms=BASELINE_MS).overlap_warning
    write_rapid_recording(tmp_path, "phy", 300, is_shuffled=False)
    assert load_spikes(tmp_path, baseline_ms=(-50, 0)).overlap_warning is None
    with pytest.raises(InputError, match="baseline that starts before -50 ms"):
        load_spikes(tmp_path, baseline_ms=BASELINE_MS)


@pytest.mark.slow
def test_preceding_values_score_the_same_in_any_unit(tmp_path):
    def compute_scores(scale):
        np.save(tmp_path / "responses.npy", scale * values)
        model = TrajectoryEncoder(PIXELS, layer=1, feature_set="CNN", preceding=True)
        result = fit_spikes(tmp_path, model=model, signal="continuous")
        tested = ventralis.evaluate(result.model, tmp_path).scores.r
        layers = run_layer_study(tmp_path, signal="continuous", select_units=False)
        return [*result.scores.r, *tested, *layers.tables["layers.csv"].r]

    values = write_drifting_signal(tmp_path, np.arange(40), 3, gain=1).repeat(5, 2)
    trials = pd.read_csv(tmp_path / "trials.csv")
    trials.assign(split=np.where(trials.index % 5, "train", "test")).to_csv(tmp_path / "trials.csv")
    start_ms = np.arange(-150, 250, 2)
    pd.DataFrame({"start_ms": start_ms, "end_ms": start_ms + 2}).to_csv(tmp_path / "bins.csv")
    scores = compute_scores(1)
    assert min(scores[:6]) > 0.8
    np.testing.assert_allclose(compute_scores(1e-6), scores, atol=1e-3)


@pytest.mark.slow
def test_every_output_of_simulated_mua_names_its_unit_and_baseline(tmp_path, capsys):
    root, flag = tmp_path / "data", "--data.baseline_ms=[-100, 0]"
    simulate_nwb(root, Simulation(images=60, targets=6, subjects=1, repeats=4), is_continuous=True)
    run_fit_command(root, tmp_path / "fit", "--data=datamodules.SpikeDataModule", flag)
    flags = f"--networks={json.dumps([PIXELS])}", "--data.root", root, flag
    run_cli("study", "layers", *flags, "--run_dir", tmp_path / "study")
    flags = "--ckpt_path", tmp_path / "fit", "--images", root / "images"
    run_cli("predict", *flags, "--run_dir", tmp_path / "new")
    assert "r of mean signal" in capsys.readouterr().out
    for name in ("fit/heldout.h5", "new/predictions.h5"):
        with h5py.File(tmp_path / name) as file:
            assert (file.attrs["unit"], *file.attrs["baseline_ms"]) == ("volts", -100, 0)
    assert read_metrics(tmp_path / "fit")["mean_rate_r"] > 0.4
    for name in ("fit", "study"):
        page = (tmp_path / name / "report.html").read_text(encoding="utf-8").lower()
        assert "baseline from -100 to 0 ms" in page
        assert "in volts" in page
        assert not [text for text in ("spikes/s", "firing", "mean rate", "_hz") if text in page]
