"""Finding a table by its conventional name, and notes about the files and sheets left unread."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from datamodules.errors import InputError, format_truncated_list

TEXT_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES)
# Excel creates a file with this prefix beside a workbook while it is open.
LOCK_FILE_PREFIX = "~$"
_ACTIVE_NOTES: ContextVar[list[str]] = ContextVar("table_notes")


def find_table(directory: Path, stem: str) -> Path | None:
    """Find the table `stem` in `directory`: a .csv file, else a .tsv file, else a workbook.

    A text file is usually an export of the workbook beside it.
    """
    paths = list_tables(directory, stem)
    by_suffix = ([path for path in paths if path.suffix.lower() == item] for item in TEXT_SUFFIXES)
    return select_table(paths, preferred=next(filter(None, by_suffix), []))


def list_tables(directory: Path, stem: str) -> list[Path]:
    """List the files in `directory` that are called `stem` and have one of `TABLE_SUFFIXES`."""
    paths = (path for path in directory.glob(f"{stem}.*") if path.stem == stem and path.is_file())
    return [path for path in paths if path.suffix.lower() in TABLE_SUFFIXES]


def select_table(paths: Collection[Path], preferred: Collection[Path]) -> Path | None:
    """Select the only `preferred` path, or else the only one; a note names the other `paths`."""
    if not (candidates := sorted(preferred or paths)):
        return None
    selected, *others = candidates
    if others:
        raise InputError(
            f"{selected.parent} has both {selected.name} and {others[0].name}. Remove one."
        )
    if unread := sorted(path.name for path in paths if path != selected):
        add_table_note(f"Read {selected}, and not {format_truncated_list(unread)} beside it")
    return selected


@contextmanager
def collect_table_notes() -> Iterator[list[str]]:
    """Yield a list that receives the distinct notes about the tables read inside the block."""
    notes: list[str] = []
    token = _ACTIVE_NOTES.set(notes)
    try:
        yield notes
    finally:
        _ACTIVE_NOTES.reset(token)


def add_table_note(note: str) -> None:
    """Add a line for the user to the enclosing `collect_table_notes` block, if there is one."""
    if note not in (notes := _ACTIVE_NOTES.get([])):
        notes.append(note)
