"""Reading, writing and locking a run directory."""

import numpy as np
import pandas as pd
import pytest

from datamodules import InputError
from ventralis.run import RunDirectory, complete_results


def test_complete_results_equal_the_written_results(tmp_path):
    tables = {"scores.csv": pd.DataFrame({"target": ["001", "=a"], "r": [0.5, np.nan]})}
    metrics = {"simulated": True, "mean_r": np.nan, "by_roi": {"V1": {"mean_r": np.inf}}}
    run = RunDirectory(tmp_path / "run")
    with run.lock("fit"):
        run.write_results(tables, metrics)
        assert not run.is_finished
    assert run.is_finished
    expected_tables, expected_metrics = complete_results(tables, metrics)
    assert expected_metrics["mean_r"] is expected_metrics["by_roi"]["V1"]["mean_r"] is None
    assert expected_tables["scores.csv"]["simulated"].all()
    assert RunDirectory(run.path).metrics == run.metrics == expected_metrics
    pd.testing.assert_frame_equal(run.read_table("scores.csv"), expected_tables["scores.csv"])
    with pytest.raises(InputError, match="holds a finished run"):
        run.check_writable("fit")


def test_interrupted_feature_export_can_be_rerun(tmp_path):
    run = RunDirectory(tmp_path)

    def write_and_interrupt():
        with run.lock("features"):
            run.write_file("features/layer1.npz", b"stale")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    with run.lock("features"):
        assert not run.has_file("features/layer1.npz")
