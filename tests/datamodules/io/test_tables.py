"""Table encodings, dialects, headers and numbers."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import InputError
from datamodules.io.tables import Table, read_table, read_written_table, write_table

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
REFERENCE = "image,v1,v2\n001,1.5,\nNA,-2.25,3\ncafé,0.125,NaN\n"
VARIANTS = {
    "reference": REFERENCE.encode(),
    "BOM and CRLF": REFERENCE.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 with tabs": REFERENCE.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a BOM": REFERENCE.encode("utf-16-le"),
    "big-endian UTF-16 with a BOM": f"\N{BYTE ORDER MARK}{REFERENCE}".encode("utf-16-be"),
    "Windows-1252": REFERENCE.encode("cp1252"),
    "decimal commas": REFERENCE.replace(",", ";").replace(".", ",").encode(),
    "title and blank rows": ("Session 3\n\n" + REFERENCE.replace("\nNA", "\n,,\n\nNA")).encode(),
    "case and padding": REFERENCE.replace("image", " Image").replace(",", " , ").encode(),
    "space separators": REFERENCE.replace(",\n", ",NaN\n").replace(",", "  ").encode(),
    "Excel's sep= line": ("sep=;\n" + REFERENCE.replace(",", ";")).encode(),
    "row index": "".join(f"{n or ''},{row}\n" for n, row in enumerate(REFERENCE.split())).encode(),
}


@pytest.fixture
def parse_table(tmp_path):
    def parse_content(content, key="image", labels=()):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, key, labels)

    return parse_content


@settings(max_examples=300)
@given(
    st.lists(st.text("abXY01_.éüñÅ'\",; ", min_size=1, max_size=8), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(ENCODINGS),
)
def test_names_round_trip_in_every_dialect(tmp_path_factory, infixes, separator, encoding):
    path, names = tmp_path_factory.getbasetemp() / "dialect.csv", [f"i{text}g" for text in infixes]
    expected = pd.DataFrame({"image": names, "v": np.arange(len(names)) - 0.25})
    decimal = "," if separator == ";" else "."
    expected.to_csv(path, sep=separator, decimal=decimal, encoding=encoding, index=False)
    table = read_table(path, "image")
    assert list(table.get_labels("image")) == names
    np.testing.assert_array_equal(table.parse_numbers(["v"])[:, 0], expected.v)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_short_tables_decode_in_every_encoding(parse_table, encoding):
    """Statistical encoding detection misreads tables of this length."""
    for name in ("é", "5€", "œuf", "µV", "Müller", "iéX1"):
        table = parse_table(f"image,v\n{name},0.08\n".encode(encoding))
        assert table.get_labels("image").tolist() == [name]


@pytest.mark.parametrize("encoding", [name for name in ENCODINGS if name.startswith("utf")])
def test_non_latin_names_decode_in_every_unicode_encoding(parse_table, encoding):
    """Detectors that count null bytes misread these as binary data in UTF-16 without a BOM."""
    names = ["_猫猫", "кошка", "犬"]
    table = parse_table("\n".join(["image", *names]).encode(encoding))
    assert table.get_labels("image").tolist() == names


def test_written_table_escapes_formulas_and_reads_back_unchanged(tmp_path):
    expected = pd.DataFrame({"=name": ["=1+1", "'-a", "NA", ""], "value": [-1, 2, np.nan, 4]})
    write_table(expected, path := tmp_path / "table.csv")
    assert path.read_text().splitlines()[:3] == ["'=name,value", "'=1+1,-1.0", "''-a,2.0"]
    pd.testing.assert_frame_equal(read_written_table(path, []), expected)


def test_byte_undefined_in_windows_1252_is_not_an_error(parse_table):
    table = parse_table(b"image,note\ncaf\xe9,a\x81\n")
    assert table.get_labels("image").tolist() == ["café"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_parse_to_the_same_table(parse_table, variant):
    table = parse_table(VARIANTS[variant])
    assert list(table.cells) == ["image", "v1", "v2"]
    assert table.get_labels("image").tolist() == ["001", "NA", "café"]
    expected = [[1.5, np.nan], [-2.25, 3], [0.125, np.nan]]
    np.testing.assert_array_equal(table.parse_numbers(["v1", "v2"]), expected)


def test_known_columns_match_in_any_case_and_with_spaces(parse_table):
    table = parse_table("Start ms;End  MS;My Label\n0;50;a\n", "start_ms", ["end_ms"])
    assert table.cells.to_dict("list") == {"start_ms": ["0"], "end_ms": ["50"], "My Label": ["a"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image;v\na;2\nb;1,234\n", "line 3: '1,234'"),
        ("image;v\na;2.5\nb;1,5\n", "line 3: '1,5'"),
        ("image,v\na,left\n", "line 2: 'left'"),
        ("image,v\na,1,5\n", "line 2: 3 cells"),
        ("image,v\na,1\nb\n", "line 3: 1 cells"),
        ('image,v\n"a,1\nb,2\n', "quotation marks"),
        ("image,v,v\na,1,2\n", "more than one column called v"),
        ("image,v\n", "no rows"),
        ("", "no text"),
    ],
)
def test_invalid_table_error_names_the_cause(parse_table, text, message):
    with pytest.raises(InputError, match=message):
        parse_table(text).parse_numbers(["v"])


@pytest.mark.parametrize(
    "text",
    [
        "file,type\na.png,text\nb.png,image\nc.png,text\n",
        "name,type\ncat,image\ndog,word\n",
        "Session 3\n\nfile;type;v\nb;image;1,5\nc;word;2\n",
        "file,objects\na.png,cat;image\nb.png,dog\n",
        "file type v\na image 1\nb word 2\n",
    ],
)
def test_data_row_that_contains_the_key_is_not_the_header(parse_table, text):
    with pytest.raises(InputError, match="needs a header with a column called 'image'"):
        parse_table(text)


@pytest.mark.parametrize(
    "text",
    [
        "image type v\na image 1\nb word 2\n",
        "Stimulus type,image,\nimage,type,v\na,image,1\nb,word,2\n",
        "Exported on Monday, by A, for B\nimage,type,v\na,image,1\nb,word,2\n",
        "One image per line of text\nimage type v\na image 1\nb word 2\n",
    ],
)
def test_header_is_found_among_lines_that_contain_the_key(parse_table, text):
    assert parse_table(text).get_labels("image").tolist() == ["a", "b"]


def test_from_frame_normalizes_like_a_file(parse_table):
    columns = {
        " Image": ["cafe\N{COMBINING ACUTE ACCENT} ", "001"],
        "Subject": ["Anna", "ANNA"],
        "run": [1, 2],
        "ncsnr": [0.5, np.nan],
    }
    frame = pd.DataFrame(columns, index=["x", "y"])
    table = Table.from_frame(frame, "`trials`", "image", ["subject"])
    expected = parse_table(frame.to_csv(index=False), "image", ["subject"])
    assert table.cells.to_dict("list") == expected.cells.to_dict("list")
    with pytest.raises(InputError, match="`trials`, row 1: 'ncsnr' is empty"):
        table.get_labels("ncsnr")
    with pytest.raises(InputError, match="`targets` needs a column called 'target'"):
        Table.from_frame(frame, "`targets`", "target")
