"""Tables that span many blocks and strips, and their memory."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from datamodules import InputError
from datamodules.io import table_numbers, table_rows
from datamodules.io.tables import read_table
from datamodules.readers.columns import read_trial_labels
from datamodules.spikes.presentation import measure_presentation


@pytest.fixture(params=[0, 10**9], ids=["read_csv", "to_numeric"])
def parse_table(request, monkeypatch, tmp_path):
    """Reads with tiny blocks, and with either parser of numbers."""
    monkeypatch.setattr(table_rows, "BLOCK_CELL_COUNT", 4)
    monkeypatch.setattr(table_numbers, "_MIN_READ_CSV_LENGTH", request.param)

    def parse_content(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, "image")

    return parse_content


@pytest.mark.parametrize("shape", [(40, 3), (70, 131)])
def test_any_columns_equal_the_written_values(parse_table, shape):
    rng = np.random.default_rng(0)
    expected = np.where(rng.random(shape) < 0.1, np.nan, rng.standard_normal(shape).round(6))
    frame = pd.DataFrame(expected).add_prefix("v").assign(image="a")
    table, selected = parse_table(frame.to_csv()), rng.permutation(shape[1])[1:]
    actual = table.parse_numbers([f"v{index}" for index in selected])
    np.testing.assert_array_equal(actual, expected[:, selected])


@pytest.mark.parametrize(
    ("last", "dtype"),
    [
        ("127", np.int8),
        ("", np.int8),
        ("-128", np.int16),
        ("-0.07", np.int16),
        ("511.83", np.int32),
        ("1e300", np.float64),
        ("0.1234567891", np.float64),
    ],
)
def test_decimals_are_stored_narrowly_and_exactly(parse_table, last, dtype):
    values = parse_table("image,v\n" + "a,3\n" * 20 + f"a,{last}\n").parse_decimals(["v"])
    assert values.stored.dtype == dtype
    np.testing.assert_array_equal(values[:, 0], [3] * 20 + [float(last or "nan")])


@pytest.mark.parametrize("text", ["True", "inf", "1_000", "1 2", "1\x002", '"1\n2"', "0x1", "-"])
def test_first_invalid_cell_is_named(parse_table, text):
    table = parse_table("image,v,w\n" + "a,1,NULL\n\n" * 20 + f"a,.,{text}\na,x,1\n")
    with pytest.raises(InputError, match=f"(?s)line {42 + text.count(chr(10))}: .* column 'w'"):
        table.parse_numbers(["v", "w"])


def test_decimal_separator_is_decided_for_the_whole_table(parse_table):
    text = "image;v\n" + "a;1,234\n" * 20
    assert parse_table(f"{text}a;0,5\n").parse_numbers(["v"])[0, 0] == 1.234
    with pytest.raises(InputError, match="line 2: '1,234'"):
        parse_table(f"{text}a;0,5\na;0.5\n").parse_numbers(["v"])


def test_late_character_decides_the_encoding(parse_table):
    text = "image,note\n" + f"a,{'x' * 999}\n" * 200 + "café,x\n"
    assert parse_table(text.encode("cp1252")).get_labels("image").iloc[-1] == "café"


@pytest.mark.parametrize("row_count", [20, 20_000])
def test_labels_keep_onsets_and_groups(tmp_path, row_count):
    onsets = np.arange(row_count) / 4
    frame = pd.DataFrame({"image": "a", "onset": onsets, "concept": onsets})
    frame.to_csv(tmp_path / "trials.csv")
    labels = read_trial_labels(read_table(tmp_path / "trials.csv", "image"), (), ["concept"])
    assert measure_presentation([labels]).interval_ms == 250
    assert labels["concept"].tolist() == list(map(str, onsets))


@pytest.mark.slow
@pytest.mark.subprocess
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_loading_45_mb_tables_adds_at_most_three_times_their_size():
    kinds = ["responses, 2 decimals", "features, counts", "trials", "fixation report", "ratings"]
    code = (
        "import json; from benchmarks.tables import measure_kind; "
        f"print(json.dumps({{kind: measure_kind(kind, ['load']) for kind in {kinds}}}))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[3])
    ratios = {kind: loads[0][0] / size for kind, (size, loads) in json.loads(output).items()}
    assert max(ratios.values()) <= 3, ratios
