"""Workbooks, written by openpyxl, XlsxWriter and xlwt, and the lookup of tables by stem."""

import datetime
import shutil
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlsxwriter
import xlwt
from PIL import Image

from datamodules import InputError, MeaningDataModule, ResponseDataModule
from datamodules.io.table_files import collect_table_notes, find_table
from datamodules.io.tables import read_table

ROWS = [
    ["image", "session", "correct", "v"],
    ["001", 1, True, 0.1234567890123456],
    [12, 2.0, False, -1e-300],
    ["NA", 10**15, True, None],
    [" cafe\N{COMBINING ACUTE ACCENT}", 3, False, "2.5"],
]
CSV = (
    "image,session,correct,v\n001,1,True,0.1234567890123456\n12,2,False,-1e-300\n"
    "NA,1000000000000000,True,\ncafé,3,False,2.5\n"
)


def write_openpyxl(path, sheets, hidden=(), merged=()):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
        for cell_range in merged:
            sheet.merge_cells(cell_range)
    workbook.save(path)
    return path


def write_cells(add_sheet, sheets):
    for name, rows in sheets.items():
        sheet = add_sheet(name)
        for index, row in enumerate(rows):
            for column, value in enumerate(row):
                sheet.write(index, column, value)


def write_xlsxwriter(path, sheets):
    with xlsxwriter.Workbook(path) as workbook:
        write_cells(workbook.add_worksheet, sheets)
    return path


def write_xlwt(path, sheets):
    workbook = xlwt.Workbook()
    write_cells(workbook.add_sheet, sheets)
    workbook.save(path)
    return path


each_writer = pytest.mark.parametrize("write", [write_openpyxl, write_xlsxwriter, write_xlwt])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trials.xlsx"


@each_writer
@pytest.mark.parametrize("name", ["table.xlsx", "table.xls", "table.csv"])
def test_workbook_equals_its_csv_whatever_its_suffix(tmp_path, write, name):
    (tmp_path / "clean.csv").write_text(CSV)
    table = read_table(write(tmp_path / name, {"Data": ROWS}), "image")
    pd.testing.assert_frame_equal(table.cells, read_table(tmp_path / "clean.csv", "image").cells)
    expected = [0.1234567890123456, -1e-300, np.nan, 2.5]
    np.testing.assert_array_equal(table.parse_numbers(["v"])[:, 0], expected)


@each_writer
@pytest.mark.parametrize("title", [[], [None, "One image per row", "image"]])
def test_error_names_sheet_and_row_of_an_offset_table(path, write, title):
    body = [[None, None, *row] for row in [*ROWS, [], ["b", 4, True, "left"]]]
    table = read_table(write(path, {"Day 1": [[]] * 24 + [title, [], *body]}), "image")
    assert table.columns == ROWS[0]
    with pytest.raises(InputError, match=r"trials\.xlsx, sheet 'Day 1', row 33: 'left'"):
        table.parse_numbers(["v"])


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (datetime.date(2024, 5, 1), "2024-05-01"),
        (datetime.datetime(2024, 5, 1, 9, 30), "2024-05-01 09:30:00"),
        (datetime.time(1, 30), "01:30:00"),
        ("#DIV/0!", "#DIV/0!"),
        (True, "True"),
    ],
)
def test_dates_errors_and_booleans_are_not_numbers(path, value, text):
    rows = [["image", "v", "w"], ["a", 1.5, "#N/A"], ["b", value, 2]]
    table = read_table(write_openpyxl(path, {"Data": rows}), "image")
    np.testing.assert_array_equal(table.parse_numbers(["w"])[:, 0], [np.nan, 2])
    with pytest.raises(InputError, match=f"row 3: '{text}' in column 'v'"):
        table.parse_numbers(["v"])


@pytest.mark.parametrize("write", [write_openpyxl, write_xlsxwriter])
def test_formula_without_result_is_rejected(path, write):
    rows = [["=TODAY()"], ["image", "v", "w"], ["a", 1, "=B3*2"], ["b", 2, "=B4*2"]]
    with pytest.raises(InputError, match="sheet 'Data', cell C3: the formula's result is not"):
        read_table(write(path, {"Notes": [["None"]], "Data": rows}), "image")


def test_formula_gives_its_stored_result(path):
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["image", "v"])
        for row, result in enumerate([0, 2.5, "#N/A"], 1):
            sheet.write_formula(row, 0, '="a"&ROW()', None, f"a{row + 1}")
            sheet.write_formula(row, 1, "=Z1", None, result)
    table = read_table(path, "image")
    assert table.cells.to_dict("list") == {"image": ["a2", "a3", "a4"], "v": ["0", "2.5", "#N/A"]}


def test_merged_cells_repeat_their_value(path):
    rows = [["Pilot"], ["subject", "image", "Area"], [None, None, "V1", "V4"]]
    rows += [["s1", "a", 1, 2], [None, "b", 3, 4], ["s2", "a", 5, 6], [None, "b", 7, 8]]
    merged = ["A1:D1", "A2:A3", "B2:B3", "C2:D2", "A4:A5", "A6:A7"]
    table = read_table(write_openpyxl(path, {"Data": rows}, merged=merged), "image")
    assert table.columns == ["subject", "image", "V1", "V4"]
    assert table.get_labels("subject").to_dict() == {4: "s1", 5: "s1", 6: "s2", 7: "s2"}


def test_open_document_is_read_unless_rows_are_merged(tmp_path):
    def write_document(row_span):
        row = '<table:table-row><table:table-cell office:value-type="string" {}><text:p>{}</text:p>'
        rows = row.format("", "image"), row.format(f'table:number-rows-spanned="{row_span}"', "001")
        body = "".join(f"{text}</table:table-cell></table:table-row>" for text in rows)
        with zipfile.ZipFile(path := tmp_path / "trials.ods", "w") as archive:
            archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
            archive.writestr("content.xml", f'<table:table table:name="A">{body}</table:table>')
        return path

    assert read_table(write_document(1), "image").get_labels("image").tolist() == ["001"]
    with pytest.raises(InputError, match="merged over rows"):
        read_table(write_document(2), "image")


def test_header_merged_over_two_columns_does_not_drop_one(path):
    write_openpyxl(path, {"Data": [["image", "V1", None, "V4"], ["a", 1, 2, 3]]}, merged=["B1:C1"])
    with pytest.raises(InputError, match="more than one column called V1"):
        read_table(path, "image")


@pytest.mark.parametrize(
    ("names", "hidden", "unread"),
    [(["A", "B"], ["A"], "'A' (hidden)"), (["A", "Trials"], [], "'A'")],
)
def test_selected_sheet_is_read_and_the_others_are_named(path, names, hidden, unread):
    sheets = {"Notes": [["Pilot"]], "Empty": []} | {name: [["image"], [name]] for name in names}
    with collect_table_notes() as notes:
        table = read_table(write_openpyxl(path, sheets, hidden), "image")
    assert table.get_labels("image").tolist() == [names[1]]
    assert notes == [f"Read the sheet '{names[1]}' of {path}, and not 'Notes', {unread}"]


@each_writer
@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"A": ROWS, "B": ROWS}, "a table in each of the sheets 'A', 'B'"),
        ({"A": [["file"], ["a"]], "B": []}, "a column called 'image', but has 'A'"),
        ({"A": [["image"]]}, "sheet 'A' has a header but no rows"),
        ({"A": [["image"], ["a", 1]]}, "sheet 'A', row 2: there is a value to the right"),
    ],
)
def test_invalid_workbook_error_names_the_cause(path, write, sheets, message):
    with pytest.raises(InputError, match=message):
        read_table(write(path, sheets), "image")


@each_writer
def test_truncated_workbook_is_rejected(path, write):
    content = write(path, {"Data": ROWS}).read_bytes()
    for length in (4, 600, len(content) // 2):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"Cannot read .* as a workbook"):
            read_table(path, "image")


def test_find_table_prefers_the_export_and_rejects_two_workbooks(tmp_path):
    for name in ("trials.XLSX", "~$trials.xlsx", "trials.old.csv", "trials.npy"):
        (tmp_path / name).touch()
    assert find_table(tmp_path, "trials") == tmp_path / "trials.XLSX"
    with pytest.raises(InputError, match="lock file"):
        read_table(tmp_path / "~$trials.xlsx", "image")
    (tmp_path / "trials.ods").touch()
    with pytest.raises(InputError, match=r"both trials\.XLSX and trials\.ods"):
        find_table(tmp_path, "trials")
    (tmp_path / "trials.csv").touch()
    with collect_table_notes() as notes:
        assert find_table(tmp_path, "trials") == tmp_path / "trials.csv"
    assert notes == [f"Read {tmp_path / 'trials.csv'}, and not trials.XLSX, trials.ods beside it"]


def write_directories(tmp_path, names, frames):
    """Write the images `names`, with `frames` as CSV files in one root and workbooks in another."""
    roots = tmp_path / "csv", tmp_path / "xlsx"
    for root in roots:
        (root / "images").mkdir(parents=True)
        for index, name in enumerate(names):
            pixels = np.random.default_rng(index).integers(0, 256, (40, 40, 3), np.uint8)
            Image.fromarray(pixels).save(root / "images" / name)
    for stem, frame in frames.items():
        for root in roots:
            (root / stem).parent.mkdir(exist_ok=True)
        frame.to_csv(roots[0] / f"{stem}.csv", index=False)
        frame.to_excel(roots[1] / f"{stem}.xlsx", index=False)
    return roots


def test_response_directory_of_workbooks_equals_that_of_csv_files(tmp_path):
    names, rng = [f"{index}.png" for index in range(12)], np.random.default_rng(0)
    values = rng.standard_normal((2, 24)).round(12)
    frames = {
        "responses": pd.DataFrame({"image": names * 2, "run": 1, "a": values[0], "b": values[1]}),
        "targets": pd.DataFrame({"target": ["b", "a"], "roi": ["V1", "V4"]}),
        "images": pd.DataFrame({"image": names, "fold": [1, 2, 3] * 4}),
        "features/band": pd.DataFrame({"image": names[::-1], "f": values[0, :12]}),
    }
    roots = write_directories(tmp_path, names, frames)
    (roots[1] / "features/~$band.xlsx").touch()
    for name in ("responses.xlsx", "features/band.xlsx"):
        shutil.copy(roots[1] / name, roots[0] / name)
    expected, actual = map(ResponseDataModule, roots)
    expected.load("fit")
    actual.load("fit")
    assert actual.compute_fingerprint() == expected.compute_fingerprint()
    assert actual.split.description == "3 folds from the 'fold' column"
    for name in ("not responses.xlsx", ": band.xlsx"):
        assert name in "\n".join(expected.describe())


def test_scene_directory_of_workbooks_equals_that_of_csv_files(tmp_path):
    names, (x, y) = ["1.png", "2.png"], np.random.default_rng(0).uniform(2, 38, (2, 8)).round(1)
    frames = {
        "ratings": pd.DataFrame({"scene": [1, 2] * 4, "x": x, "y": y, "diameter": 9, "rating": x}),
        "scenes": pd.DataFrame({"scene": [1, 2], "category": ["indoor", "outdoor"]}),
        "fixations": pd.DataFrame(
            {"CURRENT_FIX_X": [".", *x[1:]], "CURRENT_FIX_Y": y, "picture": names * 4}
        ),
    }
    expected, actual = map(MeaningDataModule, write_directories(tmp_path, names, frames))
    expected.load("study")
    actual.load("study")
    assert actual.compute_fingerprint() == expected.compute_fingerprint()
    assert actual.fixation_data.excluded_counts == {"no_position": 1}
    np.testing.assert_allclose(actual.fixation_data.points["2"], np.column_stack([y, x])[1::2])
    shutil.copy(actual.root / "fixations.xlsx", expected.root)
    (expected := MeaningDataModule(expected.root)).load("study")
    assert "not fixations.xlsx" in "\n".join(expected.describe())
