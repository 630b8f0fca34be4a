"""Reading a table from an Excel or OpenDocument workbook, as the text of its CSV export."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import ZipFile, is_zipfile

from python_calamine import (
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetMetadata,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from datamodules.errors import InputError, format_exception, format_truncated_list
from datamodules.io.table_files import add_table_note
from datamodules.io.table_header import find_header_row, normalize_name, normalize_text
from datamodules.io.table_rows import RowWidthError, TableContent, pack_rows
from datamodules.io.xlsx_parts import find_uncalculated_formula

# The first bytes of a ZIP archive, and of the compound file of an .xls or an encrypted workbook
_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class _Sheet:
    """A worksheet that has the key column.

    Attributes:
        header_row: The header's 0-based row.
        merged_ranges: The first and the last cell of each merged range, as 0-based row and column.
    """

    cells: CalamineSheet
    header_row: int
    merged_ranges: list[tuple[tuple[int, int], tuple[int, int]]]


def is_workbook(path: Path) -> bool:
    """Recognize a workbook by its content: Data Viewer's .xls reports are often text."""
    with path.open("rb") as file:
        return file.read(4) in _SIGNATURES


def read_workbook(path: Path, keys: Sequence[str]) -> tuple[TableContent, str]:
    """Read the sheet that has one of the columns `keys`. Also return a `Table.index_name`."""
    with _translate_workbook_errors(path):
        sheet = _select_sheet(path, keys)
        source = f"{path}, sheet '{sheet.cells.name}'"
        if cell := find_uncalculated_formula(path, sheet.cells.name, sheet.header_row):
            raise InputError(
                f"{source}, cell {cell}: the formula's result is not stored. Open the workbook in "
                "Excel or LibreOffice, recalculate it and save it."
            )
        try:
            return pack_rows(source, _iter_table_rows(sheet)), f"sheet '{sheet.cells.name}', row"
        except RowWidthError as error:
            raise InputError(
                f"{source}, row {error.line}: there is a value to the right of the last named "
                f"column. Name its column in row {sheet.header_row + 1}, or delete it."
            ) from None


@contextmanager
def _translate_workbook_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # A panic in calamine's Rust code is no `Exception`.
        raise InputError(
            f"Cannot read {path} as a workbook: {format_exception(error).rstrip('.')}. If it has "
            "a password, remove it; if it is an archive, extract it; else copy the table into a "
            "new workbook."
        ) from error


def _select_sheet(path: Path, keys: Sequence[str]) -> _Sheet:
    """Select the only sheet with the key column, or among several the one named like the file."""
    is_ods = _check_open_document(path)
    # Given a path, calamine would choose the format by the suffix.
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
        entries = [item for item in workbook.sheets_metadata if item.typ == SheetTypeEnum.WorkSheet]
        sheets, filled_entries = [], []
        for entry in entries:
            cells = workbook.get_sheet_by_name(entry.name, load_merged_cells=not is_ods)
            if cells.start is None:
                continue
            filled_entries.append(entry)
            rows = (row for _, row in _iter_rows(cells))
            if _is_visible(entry) and (index := find_header_row(rows, keys)) is not None:
                merged_ranges = [] if is_ods else cells.merged_cell_ranges
                sheets.append(_Sheet(cells, cells.start[0] + index, merged_ranges))
    if not sheets:
        raise InputError(
            f"{path} needs a visible sheet with a column called '{keys[-1]}', but has "
            f"{_format_sheets(filled_entries) or 'only empty sheets'}. Rename the column or, if "
            "the file is unrelated, the file."
        )
    stem = normalize_name(path.stem)
    selected, *others = [
        item for item in sheets if normalize_name(item.cells.name) == stem
    ] or sheets
    if others:
        names = format_truncated_list(f"'{item.cells.name}'" for item in sheets)
        raise InputError(
            f"{path} has a table in each of the sheets {names}. Combine them in one sheet, or hide "
            "all but one."
        )
    if unread := [entry for entry in filled_entries if entry.name != selected.cells.name]:
        add_table_note(
            f"Read the sheet '{selected.cells.name}' of {path}, and not {_format_sheets(unread)}"
        )
    return selected


def _check_open_document(path: Path) -> bool:
    """Return whether `path` is an .ods file; reject merged rows, which calamine leaves empty."""
    if not is_zipfile(path):
        return False
    with ZipFile(path) as archive:
        is_ods = "content.xml" in archive.namelist()
        if is_ods and re.search(rb'number-rows-spanned="(?!1")', archive.read("content.xml")):
            raise InputError(
                f"{path} has cells merged over rows. Unmerge them, or save it as .xlsx."
            )
    return is_ods


def _is_visible(entry: SheetMetadata) -> bool:
    return entry.visible == SheetVisibleEnum.Visible


def _format_sheets(entries: Sequence[SheetMetadata]) -> str:
    names = (f"'{entry.name}'" + ("" if _is_visible(entry) else " (hidden)") for entry in entries)
    return format_truncated_list(names)


def _iter_rows(cells: CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    """Yield each 0-based row number and its strings, from the cell `cells.start`."""
    assert cells.start is not None
    first_row = cells.start[0]
    rows: Iterator[list[Any]] = cells.iter_rows(preserve_errors=True)
    for index, row in enumerate(rows):
        if index >= first_row:
            yield index, list(map(_format_value, row))


def _iter_table_rows(sheet: _Sheet) -> Iterator[tuple[int, list[str]]]:
    """Yield the 1-based rows from the header, with a merged range's value in all its cells."""
    assert sheet.cells.start is not None
    first_column, ranges_by_row = sheet.cells.start[1], defaultdict(list)
    # If the header's cells are merged over several rows, the last row has the column names.
    header_row = sheet.header_row
    for (top, left), (bottom, right) in sheet.merged_ranges:
        header_row = max(header_row, bottom) if top == sheet.header_row else header_row
        if 0 <= left - first_column < sheet.cells.width:
            ranges_by_row[top].append((bottom, left - first_column, right - first_column))
    active: list[tuple[int, int, int, str]] = []
    for index, row in _iter_rows(sheet.cells):
        active += [(*span, row[span[1]]) for span in ranges_by_row.get(index, ())]
        # A row without a value of its own is a spacer, even inside a merged range.
        for _, left, right, text in active if active and any(row) else ():
            row[left : right + 1] = [text] * len(row[left : right + 1])
        active = [span for span in active if span[0] > index]
        if index >= header_row:
            yield index + 1, row


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        # Workbooks store integers as floats, and session 1 must not become '1.0'.
        return repr(value).removesuffix(".0")
    return value.value if isinstance(value, CellError) else normalize_text(str(value))
