"""Progress in a terminal and in a log file."""

import sys

import pytest

import ventralis
from callbacks import progress
from encoders import FinetuneEncoder
from tests.helpers import PIXEL_BACKBONE, write_data


@pytest.fixture
def fit_and_read_output(tmp_path, capsys):
    def fit():
        write_data(tmp_path)
        phases = [{"epochs": 3, "batch_size": 20, "lr": 0.01}]
        model = FinetuneEncoder(PIXEL_BACKBONE | {"taps": ["output"]}, phases, 4)
        ventralis.fit(model, tmp_path, verbose=False)
        return "".join(capsys.readouterr())

    return fit


def test_a_log_file_gets_no_bar_and_one_line_per_interval(fit_and_read_output, monkeypatch):
    output = fit_and_read_output()
    assert "\r" not in output
    assert "epoch" not in output
    monkeypatch.setattr(progress, "_LOG_INTERVAL_S", 0)
    lines = [line for line in fit_and_read_output().splitlines() if line.startswith("Stage")]
    assert len(lines) == 6
    assert lines[-1].startswith("Stage 1/1, epoch 3: batch 2/2, val/mean_r")


def test_a_terminal_gets_a_bar(fit_and_read_output, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\rStage 1/1, epoch 3" in fit_and_read_output()
