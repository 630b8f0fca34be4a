"""Detection of formulas without a result in .xlsx files, which calamine reads as empty or as 0."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree
from zipfile import ZipFile, is_zipfile

_WORKBOOK_PART, _RELATIONSHIPS_PART = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"
_FORMULA_TAG_PATTERN = re.compile(rb"f(?<=[<:]f)[ >/]")
_BLOCK_BYTES = 2**20


def find_uncalculated_formula(path: Path, sheet_name: str, header_row: int) -> str | None:
    """Return a cell such as `B2`, from the 0-based `header_row` down, whose formula has no result.

    Scripts cannot calculate: openpyxl stores no result, and XlsxWriter stores 0 for each formula
    and requests a calculation on loading.
    """
    if not is_zipfile(path):
        return None
    with ZipFile(path) as archive:
        if _WORKBOOK_PART not in archive.namelist():
            return None
        workbook = ElementTree.fromstring(archive.read(_WORKBOOK_PART))
        part = _find_sheet_part(archive, workbook, sheet_name)
        is_stale = any(
            element.get("fullCalcOnLoad") in ("1", "true")
            for element in workbook.iterfind("{*}calcPr")
        )
        # By column, the first formula's cell; None once the column has a result other than 0
        zero_cells: dict[str, str | None] = {}
        for cell in _iter_formula_cells(archive, part):
            name, result = cell.get("r", "?"), cell.findtext("{*}v")
            column = name.rstrip("0123456789")
            if name != column and int(name.removeprefix(column)) <= header_row:
                continue
            # The result of a text formula may be empty.
            if not result and cell.get("t") not in ("str", "inlineStr"):
                return name
            zero_cells[column] = zero_cells.get(column, name) if result == "0" else None
    return next(filter(None, zero_cells.values()), None) if is_stale else None


def _find_sheet_part(archive: ZipFile, workbook: ElementTree.Element, sheet_name: str) -> str:
    sheet = next(
        item for item in workbook.iterfind(".//{*}sheet") if item.get("name") == sheet_name
    )
    identifier = next(value for key, value in sheet.items() if key.endswith("}id"))
    relationships = ElementTree.fromstring(archive.read(_RELATIONSHIPS_PART))
    target = next(item.attrib["Target"] for item in relationships if item.get("Id") == identifier)
    return str(PurePosixPath("/xl", target)).removeprefix("/")


def _iter_formula_cells(archive: ZipFile, part: str) -> Iterator[ElementTree.Element]:
    with archive.open(part) as stream:
        # Most sheets have no formula, and a search is much faster than parsing.
        block = b""
        while not _FORMULA_TAG_PATTERN.search(block):
            if len(block := block[-2:] + stream.read(_BLOCK_BYTES)) <= 2:
                return
    with archive.open(part) as stream:
        for _, element in ElementTree.iterparse(stream):
            if element.tag.endswith("}row"):
                yield from element.iterfind("{*}c[{*}f]")
                element.clear()
