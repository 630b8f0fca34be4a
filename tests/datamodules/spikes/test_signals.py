"""Counts, rates and continuous signals."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.io import savemat

import ventralis
from datamodules import InputError
from tests.helpers import read_metrics, run_cli, run_fit_command, write_data, write_images
from tests.spikes import PIXELS, fit_spikes, load_spikes, run_layer_study, write_binned_counts


@pytest.fixture
def counts(tmp_path):
    return write_binned_counts(tmp_path)


def test_each_signal_gives_window_values_in_its_unit(tmp_path, counts):
    def load_responses(values, signal):
        np.save(tmp_path / "responses.npy", values)
        return load_spikes(tmp_path, signal=signal).recording.subjects[0].responses

    expected = load_responses(counts, None)
    torch.testing.assert_close(load_responses(100 * counts, "rate"), expected)
    torch.testing.assert_close(load_responses(counts / 4, "counts"), expected / 4)
    torch.testing.assert_close(load_responses(counts - 1, "continuous"), expected / 100 - 1)


@pytest.mark.parametrize(
    ("convert", "signal", "message"),
    [
        (lambda counts: counts - 0.5, None, "negative values"),
        (lambda counts: counts - 1, "counts", "negative values"),
        (lambda counts: counts / 3, None, "fractions"),
        (lambda counts: (100 * counts).astype(np.uint16), None, "multiples of 100"),
        (lambda counts: (97 * counts + 1).round(), None, r"would average [\d,]+ spikes/s"),
    ],
)
def test_values_that_may_not_be_counts_are_rejected(tmp_path, counts, convert, signal, message):
    np.save(tmp_path / "responses.npy", convert(counts))
    with pytest.raises(InputError, match=f"{message}.*`data.signal`"):
        load_spikes(tmp_path, signal=signal)


def test_an_unknown_signal_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"`data\.signal` is 'count'"):
        load_spikes(tmp_path, signal="count")


def test_rasters_follow_the_signal_and_other_matlab_files_are_skipped(tmp_path):
    names = np.array(write_images(tmp_path / "images", 10)[0], object)
    content = {
        "raster_data": np.full((10, 300), 12.5),
        "raster_labels": {"stimulus_ID": names},
        "raster_site_info": {"alignment_event_time": 1},
    }
    savemat(tmp_path / "unit.mat", content)
    savemat(tmp_path / "eye.mat", {"x": np.zeros(3)})
    with pytest.raises(InputError, match=r"unit\.mat does not hold spike counts"):
        load_spikes(tmp_path)
    data = load_spikes(tmp_path, signal="rate")
    torch.testing.assert_close(data.recording.subjects[0].responses, torch.full((10, 22), 12.5))
    assert data.summarize_exclusions()["files"] == ["eye.mat"]


@pytest.mark.slow
def test_no_output_of_a_continuous_signal_has_a_percentage_or_a_rate(tmp_path, counts, capsys):
    np.save(tmp_path / "responses.npy", counts + 0.25)
    root, signal = f"--data.root={tmp_path}", "--data.signal=continuous"
    run_fit_command(tmp_path, tmp_path / "fit", "--data=datamodules.SpikeDataModule", signal)
    run_cli("test", "--ckpt_path", tmp_path / "fit", root, "--run_dir", tmp_path / "test")
    flags = [f"--networks={json.dumps([PIXELS])}", signal, "--preceding=[]"]
    run_cli("study", "layers", root, *flags, "--run_dir", tmp_path / "study")
    assert "percentage" not in capsys.readouterr().out.replace(str(tmp_path), "")
    for name in ("fit", "test"):
        assert read_metrics(tmp_path / name)["error_percent"] is None
        assert read_metrics(tmp_path / name)["mean_rate_r"] > 0.4
    for name in ("fit", "test", "study"):
        page = (tmp_path / name / "report.html").read_text(encoding="utf-8").lower()
        assert "signal values were averaged" in page
        assert not any(text in page for text in ("spikes/s", "percentage", "_hz"))


def test_evaluation_rejects_rates_if_the_fit_read_counts(tmp_path, counts):
    result = fit_spikes(tmp_path)
    assert 5 < result.metrics["error_percent"] < 60
    assert result.metrics["error_relative_to"] == "all images"
    np.save(tmp_path / "responses.npy", 100 * counts)
    with pytest.raises(InputError, match=r"`data\.signal`"):
        ventralis.evaluate(result.model, tmp_path)


def test_signed_values_without_a_time_axis_have_no_error_percentage(tmp_path):
    write_data(tmp_path)
    assert pd.isna(fit_spikes(tmp_path).scores.error_percent).all()
    tables = run_layer_study(tmp_path).tables
    assert tables["layers.csv"].error_percent.isna().all()
    assert set(tables["best_layers.csv"].measure) == {"r"}
