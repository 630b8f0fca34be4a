"""The readers of the table layout, whose responses may be in any array file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from datamodules.errors import InputError, format_truncated_list
from datamodules.io.table_files import add_table_note, find_table, list_tables
from datamodules.readers import Reader, ReadOptions
from datamodules.readers.array_files.axes import TIME, TRIAL, UNIT
from datamodules.readers.array_files.blocks import MIN_CACHED_BYTES
from datamodules.readers.array_files.formats import ARRAY_SUFFIXES, NETCDF_SUFFIXES, NUMPY_SUFFIXES
from datamodules.readers.array_files.layout import Layout, read_array_layout
from datamodules.readers.array_files.stimulus_sets import list_files
from datamodules.readers.array_files.time_bins import read_bin_table
from datamodules.readers.array_settings import ArraySettings
from datamodules.readers.arrays import open_array
from datamodules.readers.table import DESCRIPTION, read_table_layout
from datamodules.recording import Trials

_STEMS = ("trials", "responses")


class TableReader(Reader):
    """Reads the table layout without a time axis."""

    description = DESCRIPTION
    tasks = ("fmri",)

    def recognize_format(self) -> bool:
        """Return whether `root` has one of the layout's default file names."""
        has_array = (self.root / "responses.npy").is_file() and list_tables(self.root, "trials")
        return bool(has_array) or any((self.root / f"{stem}.csv").is_file() for stem in _STEMS)

    def read_trials(self, options: ReadOptions) -> Trials:
        """Read all subjects."""
        return read_layout(self.root, options).trials


class ArrayFileReader(TableReader):
    """Reads an array file or a workbook, which may also be a stray file beside another format."""

    description = "a .mat, HDF5 or netCDF file with images/ or a Brain-Score stimulus set"
    is_fallback = True

    def recognize_format(self) -> bool:
        """Return whether `root` has a trial table, a netCDF file, or `images/` and an array."""
        if any(list_tables(self.root, stem) for stem in _STEMS):
            return True
        suffixes = ARRAY_SUFFIXES if (self.root / "images").is_dir() else NETCDF_SUFFIXES
        return bool(_list_array_files(self.root, suffixes))


def read_layout(root: Path, options: ReadOptions) -> Layout:
    """Read the responses from the array file that `options` name, or else from the only source."""
    if path := _select_array_file(root, options.array or ArraySettings()):
        return read_array_layout(root, path, options)
    bin_path = find_table(root, "bins") if options.task == "spikes" else None
    path, bins = root / "responses.npy", read_bin_table(bin_path) if bin_path else None
    # Reading the rows of a large column-major array would pass over all of it for each block.
    is_large = path.is_file() and path.stat().st_size >= MIN_CACHED_BYTES
    if is_large and np.isfortran(array := open_array(path, bins is not None)):
        settings = ArraySettings(axes=[TRIAL, UNIT, TIME][: array.ndim])
        return read_array_layout(root, path, replace(options, array=settings))
    if bins is not None and len(bins) != (bin_count := open_array(path, True).shape[2]):
        raise InputError(
            f"{bin_path} lists {len(bins)} bins, but {path} has {bin_count}. If the array's axes "
            "are not trials, units and bins, set `data.array.axes`."
        )
    trials = read_table_layout(root, bins is not None, options.label_columns)
    source = path if path.is_file() else find_table(root, "responses") or root
    return Layout(trials, source, bins, bin_path or source)


def _list_array_files(root: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """List the files in `root`, or else the assemblies in its subdirectories."""
    return list_files(root, "*", suffixes) or list_files(root, "*/*", NETCDF_SUFFIXES)


def _select_array_file(root: Path, settings: ArraySettings) -> Path | None:
    """Return the file of the responses; None for a table, or for responses.npy without settings."""
    if settings.file:
        if not (root / settings.file).is_file():
            raise InputError(
                f"`data.array.file` is '{settings.file}', but {root} has no such file."
            )
        return root / settings.file
    paths = _list_array_files(root, ARRAY_SUFFIXES + NUMPY_SUFFIXES)
    has_array = root / "responses.npy" in paths
    if not paths or (settings == ArraySettings() and (has_array or find_table(root, "responses"))):
        selected, name = None, "responses.npy" if has_array else "the table of responses"
    else:
        # A .npy file has no variables.
        named = [path for path in paths if path.suffix != ".npy"] if settings.variable else []
        candidates = [path for path in named or paths if path.stem == "responses"] or named or paths
        if len(candidates) > 1:
            names = format_truncated_list(path.relative_to(root) for path in candidates)
            raise InputError(f"{root} has the array files {names}. Set `data.array.file` to one.")
        selected, name = candidates[0], candidates[0].name
    if unread := [path.name for path in paths if path.name != name]:
        add_table_note(f"Read {name}, and not {format_truncated_list(unread)} beside it")
    return selected
