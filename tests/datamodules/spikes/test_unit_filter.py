"""The condition `data.units`."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat

import ventralis
from datamodules import InputError, SpikeDataModule
from datamodules.spikes.unit_filter import UnitFilter
from tests.helpers import read_metrics, read_scores, run_cli, run_fit_command, write_images
from tests.spikes import fit_spikes, get_rates, get_units, load_spikes, write_binned_counts

UNITS = pd.DataFrame(
    {
        "snr": ["9", "10", "", "1e2", "inf"],
        "roi": ["V1", "V1; early", "IT", "", "V4"],
        "ISI viol. (%)": ["0,5", "1,25", "n/a", "0", "2"],
        "is_stable": ["True", "false", "1", "0", ""],
        "amplitude": np.float32([0.1, 0.2, np.nan, 1, 2]),
    }
)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("snr > 9", "01?11"),
        ("10 <= SNR < 1000", "01?10"),
        ("snr != 10.0", "10?11"),
        ("snr not in [9, 100]", "01?01"),
        ("not snr > 9", "10?00"),
        ("snr > 9 or snr is None", "01111"),
        ("snr > 9 and area == 'v1'", "010?0"),
        ("area in ['early', 'IT']", "011?0"),
        ("roi is not None", "11101"),
        ("`ISI viol. (%)` < 1", "10?10"),
        ("is_stable", "1010?"),
        ("is_stable == False", "0101?"),
        ("-1 < amplitude <= 0.1", "10?00"),
    ],
)
def test_conditions_compare_numbers_and_leave_missing_values_open(condition, expected):
    result = UnitFilter(condition).evaluate(UNITS)
    assert "".join("?" if pd.isna(value) else str(int(value)) for value in result) == expected


COMPARISONS = st.builds(
    "{} {} {}".format,
    st.sampled_from("ab"),
    st.sampled_from(["<", "<=", ">", ">=", "==", "!="]),
    st.integers(-12, 12),
)


def combine_conditions(parts):
    pairs = st.builds("({} {} {})".format, parts, st.sampled_from(["and", "or"]), parts)
    return pairs | parts.map("not ({})".format)


@given(st.recursive(COMPARISONS, combine_conditions, max_leaves=3))
def test_conditions_on_text_equal_pandas_on_numbers(condition):
    numbers = pd.DataFrame(np.random.default_rng(0).integers(-12, 13, (20, 2)), columns=["a", "b"])
    actual = UnitFilter(condition).evaluate(numbers.astype(str))
    assert actual.tolist() == numbers.eval(condition).tolist()


@pytest.mark.parametrize(
    "condition",
    [
        *("snr = 1", "snr > 1 & snr < 3", "roi == V1", "roi < 'V1'", "snr in [1, 'a']", "1 < 2"),
        *("snr.abs() > 1", "print('executed')", "snr > len('a')", "'V' in roi", "(" * 300),
    ],
)
def test_other_syntax_is_rejected_before_any_data_is_read(condition):
    with pytest.raises(InputError, match=r"`data\.units` is .* invalid\. Compare a column"):
        SpikeDataModule(units=condition)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("depth > 1", "column 'depth', but the units have only amplitude, is_stable, ISI"),
        ("area in ['V1', 'V2']", "'V2', which no unit has in 'roi'. The values are IT, V1"),
        ("roi != 'TI'", "'TI', which no unit has"),
        ("snr in [9, 11]", "11, which no unit has"),
        ("roi > 1", "compares 'roi' with a number, .*'V1'"),
    ],
)
def test_unknown_columns_and_values_are_named_with_the_available_ones(condition, message):
    with pytest.raises(InputError, match=message):
        UnitFilter(condition).evaluate(UNITS)


def write_targets(root, snr):
    targets = {"target": list("abcd"), "area": ["V4", "V4", "IT", "IT"], "snr": snr}
    pd.DataFrame(targets).to_csv(root / "targets.csv", index=False)


def test_evaluation_scores_the_filtered_units_of_the_fit(tmp_path):
    write_binned_counts(tmp_path)
    write_targets(tmp_path, [1, 12, 3, 20])
    expected = get_rates(load_spikes(tmp_path))[:, 1:]
    torch.testing.assert_close(get_rates(load_spikes(tmp_path, units="snr > 2")), expected)
    with pytest.raises(InputError, match=r"No unit .*\(4 unit filter\). Check `data.units`"):
        load_spikes(tmp_path, units="snr > 100")
    result = fit_spikes(tmp_path, units="snr > 2")
    assert result.metrics["left_out"]["units"] == {"unit_filter": 1}
    write_targets(tmp_path, [9, 1, 9, 9])
    evaluation = ventralis.evaluate(result.model, SpikeDataModule(tmp_path))
    assert list(evaluation.scores.target) == list("bcd")
    with pytest.raises(InputError, match="only one of them has b"):
        ventralis.evaluate(result.model, SpikeDataModule(tmp_path, units="snr > 5"))


@pytest.mark.slow
def test_the_command_line_takes_a_condition_and_test_inherits_it(tmp_path):
    write_binned_counts(tmp_path)
    write_targets(tmp_path, [1, 12, 3, 20])
    condition = 'snr > 2 and area in ["IT"]'
    flags = "--data=datamodules.SpikeDataModule", "--data.units", condition
    fit, test = run_fit_command(tmp_path, tmp_path / "fit", *flags), tmp_path / "test"
    run_cli("test", "--ckpt_path", fit, "--data.root", tmp_path, "--run_dir", test)
    for run_dir in (fit, test):
        assert list(read_scores(run_dir).index) == ["c", "d"]
        assert sum(read_metrics(run_dir)["left_out"]["units"].values()) == 2
        assert "Only units with snr &gt; 2" in (run_dir / "report.html").read_text("utf-8")


def test_rasters_are_filtered_by_their_site_info(tmp_path):
    labels = {"stimulus_ID": np.array(write_images(tmp_path / "images", 10)[0], object)}
    for name, site in {
        "a": {"depth": 9.0},
        "b": {"depth": 10.0, "waveform": [1, 2]},
        "c": {},
    }.items():
        site["alignment_event_time"] = 1
        content = {
            "raster_data": np.eye(10, 300),
            "raster_labels": labels,
            "raster_site_info": site,
        }
        savemat(tmp_path / f"{name}.mat", content)
    data = load_spikes(tmp_path, units="depth > 9")
    assert list(get_units(data).index) == ["b"]
    assert any(line.startswith("1 units lack a value") for line in data.describe())
