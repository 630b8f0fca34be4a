"""A Brain-Score stimulus set: a table of ids and file names, with a zip file or its contents."""

import shutil
import zipfile
from pathlib import Path

import pandas as pd
from filelock import FileLock
from xxhash import xxh3_128_hexdigest

from datamodules.errors import InputError, format_truncated_list
from datamodules.io.array_cache import read_file_stats
from datamodules.io.feature_cache import get_cache_root
from datamodules.io.table_files import TABLE_SUFFIXES
from datamodules.io.tables import Table, read_table
from datamodules.limits import check_disk_space
from datamodules.readers.array_files.variables import translate_read_errors
from datamodules.readers.joining import normalize_image_names

# Packages before 2022 have `image_id`.
ID_COLUMNS = ("stimulus_id", "image_id")
_OTHER_TABLES = ("targets", "bins", "splits", "planted")


def list_files(directory: Path, pattern: str, suffixes: tuple[str, ...]) -> list[Path]:
    """List the matches of `pattern` with one of `suffixes`, except hidden and lock files."""
    return sorted(
        path
        for path in directory.glob(pattern)
        if path.suffix.lower() in suffixes and path.is_file() and path.name[0] not in ".~"
    )


def find_stimulus_set(root: Path, identifier: str) -> Path | None:
    """Find the stimulus table in `root` or, as in BrainIO's cache, in a subdirectory."""
    paths = list_files(root, "*", TABLE_SUFFIXES) + list_files(root, "*/*", TABLE_SUFFIXES)
    paths = [p for p in paths if p.stem not in _OTHER_TABLES and p.parent != root / "features"]
    stem = identifier.replace(".", "_")
    # A later criterion applies only if no file meets an earlier one.
    paths = (
        [path for path in paths if path.stem in (f"stimulus_{stem}", f"image_{stem}")]
        or [path for path in paths if stem and path.stem.endswith(stem)]
        or [path for path in paths if path.with_suffix(".zip").is_file()]
        or [path for path in paths if path.stem.lower().startswith(("stim", "image_"))]
        or [path for path in paths if path.stem != "images"]
    )
    if len(paths) > 1:
        names = format_truncated_list(path.relative_to(root) for path in paths)
        raise InputError(f"{root} has the tables {names}. Set `data.array.stimulus_set` to one.")
    return paths[0] if paths else None


def read_stimulus_set(path: Path, columns: list[str], has_numeric_ids: bool) -> pd.DataFrame:
    """Read `filename` and those of `columns` that the table has, indexed by id."""
    if not path.is_file():
        raise InputError(f"`data.array.stimulus_set` is {path}, which is not a file.")
    try:
        table = read_table(path, "filename", [*ID_COLUMNS, *columns])
        ids = _read_ids(table, has_numeric_ids)
    except InputError as error:
        fix = "If it is not the stimulus set, set `data.array.stimulus_set`, to '' for none."
        raise InputError(f"{error} {fix}") from error
    cells = table.cells[[name for name in dict.fromkeys(["filename", *columns]) if name in table]]
    is_distinct = ~cells.assign(stimulus_id=ids).duplicated()
    cells, ids = cells[is_distinct], ids[is_distinct]
    if (is_duplicate := ids.duplicated()).any():
        problem = f"the id '{ids[is_duplicate].iloc[0]}' is listed twice. Remove one row."
        raise table.create_error(is_duplicate.idxmax(), problem)
    return cells.set_axis(ids.to_numpy())


def find_image_directory(root: Path, table_path: Path, names: "pd.Series[str]") -> Path:
    """Return the directory with the files `names`. If none has them all, unpack the zip file."""
    parent, paths = table_path.parent, normalize_image_names(names.drop_duplicates()).tolist()
    directories = [parent / table_path.stem, parent / "images", parent, root / "images"]
    directories += sorted(filter(Path.is_dir, parent.iterdir()))
    for directory in directories:
        if all((directory / path).is_file() for path in paths):
            return directory
    archives = list_files(parent, "*", (".zip",))
    if (
        len(archives := [path for path in archives if path.stem == table_path.stem] or archives)
        == 1
    ):
        extracted = _extract_archive(archives[0])
        directories = [extracted, *sorted(filter(Path.is_dir, extracted.iterdir()))]
    # Joining the images reports those that the best directory lacks.
    counts = [sum((item / path).is_file() for path in paths[:100]) for item in directories]
    if not any(counts):
        raise InputError(
            f"{table_path} lists files such as '{paths[0]}', but they are neither in {parent} nor "
            f"in {table_path.stem}.zip. Add the images."
        )
    return directories[counts.index(max(counts))]


def _read_ids(table: Table, is_numeric: bool) -> "pd.Series[str]":
    if (column := next((name for name in ID_COLUMNS if name in table), None)) is None:
        raise InputError(f"{table.path} needs a column called '{ID_COLUMNS[0]}'.")
    ids = table.get_labels(column)
    # BrainIO reads the table with pandas, so `007` and `7.0` match the number 7.
    return ids.str.replace(r"^0*(\d+?)(\.0*)?$", r"\1", regex=True) if is_numeric else ids


def _extract_archive(path: Path) -> Path:
    """Unpack a zip file into the cache once, since the data directory may be read-only."""
    key = repr(read_file_stats([path]))
    directory = get_cache_root() / "stimuli" / xxh3_128_hexdigest(key.encode()) / path.stem
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.parent / ".lock"), translate_read_errors(path):
        if not directory.is_dir():
            shutil.rmtree(staging := directory.parent / ".partial", ignore_errors=True)
            staging.mkdir()
            with zipfile.ZipFile(path) as archive:
                byte_count = sum(member.file_size for member in archive.infolist())
                check_disk_space({staging: byte_count}, "Free disk space, or set VENTRALIS_CACHE.")
                archive.extractall(staging)
            staging.rename(directory)
    return directory
