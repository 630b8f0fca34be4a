"""Feature files: one band per `BAND.npz` or table such as `BAND.csv`, joined by image name."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from datamodules.errors import InputError, format_exception, format_truncated_list
from datamodules.feature_arrays import FeatureArray, convert_band, find_conflicting_row
from datamodules.images import Stimulus, attach_bands
from datamodules.io.files import write_atomically
from datamodules.io.image_files import IMAGE_SUFFIXES
from datamodules.io.table_files import LOCK_FILE_PREFIX, TEXT_SUFFIXES, WORKBOOK_SUFFIXES
from datamodules.io.table_header import normalize_text
from datamodules.io.tables import read_table
from datamodules.limits import check_memory
from numerics.arrays import split_range

# A workbook is skipped if a file with one of these suffixes has its stem.
_EXPORT_SUFFIXES = (".npz", *TEXT_SUFFIXES)
_IGNORED_PREFIXES = (".", LOCK_FILE_PREFIX)
_BLOCK_VALUE_COUNT = 2**20
_NPZ_HINT = "Save it with `np.savez(path, image=np.array(names, dtype=str), features=array)`."


def attach_feature_files(
    directory: Path, stimuli: Sequence[Stimulus]
) -> tuple[list[Stimulus], list[str]]:
    """Read each feature file in `directory` as the band that its stem names.

    Returns `stimuli` with their rows as `features`, and lines that describe what was read.
    """
    if not directory.is_dir():
        raise InputError(f"The directory {directory} does not exist. Check `data.features`.")
    bands: dict[str, FeatureArray] = {}
    lines, skipped_files = [], []
    paths = [path for path in directory.iterdir() if not path.name.startswith(_IGNORED_PREFIXES)]
    exported_stems = {path.stem for path in paths if path.suffix.lower() in _EXPORT_SUFFIXES}
    for path in sorted(paths):
        suffixes = _EXPORT_SUFFIXES if path.stem in exported_stems else WORKBOOK_SUFFIXES
        if path.suffix.lower() not in suffixes or path.is_dir():
            skipped_files.append(path.name)
            continue
        if path.stem in bands:
            raise InputError(f"The band '{path.stem}' is defined twice. Rename or remove {path}.")
        names, array, unused_keys = _read_feature_file(path)
        bands[path.stem] = _join_rows(path, names, array, stimuli)
        line = f"Band '{path.stem}': {array[0].size:,} features from {path}"
        if unused_count := len(names) - len(stimuli):
            line += f"; {unused_count:,} of its {len(names):,} rows are not used"
        if unused_keys:
            line += f"; skipped its arrays {format_truncated_list(unused_keys)}"
        lines.append(line)
    if skipped_files:
        lines.append(
            f"Skipped in {directory}: {format_truncated_list(skipped_files)}. A feature file is a "
            ".npz, .csv or .tsv file, or else a workbook, that names the image of each row"
        )
    return attach_bands(stimuli, bands), lines


def write_feature_file(path: Path, names: Sequence[str], array: ArrayLike) -> None:
    """Atomically write `array`, which has a row per image in `names`, to a `.npz` feature file."""
    if path.suffix != ".npz":
        raise InputError(f"The feature file {path} must have the suffix .npz.")
    band = convert_band(array, f"The array for {path}", names)
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, image=np.array(names, dtype=str), features=band)


def _read_feature_file(path: Path) -> tuple[list[str], FeatureArray, list[str]]:
    """Return the image names, their features, and the keys of any other arrays in the file."""
    if not path.is_file():
        raise InputError(f"{path} is a broken link or not a regular file. Replace or remove it.")
    if path.suffix.lower() != ".npz":
        table = read_table(path, "image")
        names = table.get_labels("image").tolist()
        if not (columns := [column for column in table.columns if column != "image"]):
            raise InputError(f"{path} has only the column 'image'. Add a column per feature.")
        band = table.parse_numbers(columns, np.float32)
        # Validating each row's extremes avoids a copy of the band.
        convert_band(np.column_stack([band.min(1), band.max(1)]), str(path), names)
        return names, band, []
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            if not {"image", "features"} <= set(file):
                raise ValueError(f"it has the arrays [{format_truncated_list(file)}]")
            byte_count = zipfile.ZipFile(stream).getinfo("features.npy").file_size
            check_memory(byte_count, f"Reading {path}", "Save fewer features.")
            image, features = file["image"], file["features"]
            other_keys = sorted(set(file) - {"image", "features"})
        if image.ndim != 1 or image.dtype.kind not in "USiu":
            raise ValueError(f"'image' has dtype {image.dtype} and shape {image.shape}")
        names = list((np.char.decode(image) if image.dtype.kind == "S" else image).astype(str))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {format_exception(error)}. {_NPZ_HINT}") from error
    return names, convert_band(features, f"'features' in {path}", names), other_keys


def _join_rows(
    path: Path, names: list[str], array: FeatureArray, stimuli: Sequence[Stimulus]
) -> FeatureArray:
    """Select each stimulus's row by its name or a copy's; a unique stem may replace the name."""
    names = [normalize_text(name).strip().replace("\\", "/").removeprefix("./") for name in names]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{path} lists {format_truncated_list(duplicates)} more than once. Keep one row per "
            "image."
        )
    row_by_name = {name: row for row, name in enumerate(names)}
    aliases = [[file.name for file in (stimulus, *stimulus.copies)] for stimulus in stimuli]
    stems = {name: _remove_image_suffix(name) for group in aliases for name in group}
    stem_counts = Counter(stems.values())
    for name, stem in stems.items():
        if stem in row_by_name and stem_counts[stem] == 1:
            row_by_name.setdefault(name, row_by_name[stem])
    matches = [[row_by_name[name] for name in group if name in row_by_name] for group in aliases]
    if missing := [group[0] for group, rows in zip(aliases, matches, strict=True) if not rows]:
        raise InputError(
            f"{path} has no row for {len(missing)} of {len(stimuli)} images: "
            f"{format_truncated_list(missing)}. Add them, or correct the file's names, which look "
            f"like '{names[0]}'."
        )
    reference_rows = np.arange(len(names))
    for rows in matches:
        reference_rows[rows] = rows[0]
    if (row := find_conflicting_row(array, reference_rows)) is not None:
        raise InputError(
            f"'{names[reference_rows[row]]}' and '{names[row]}' have identical pixels, but "
            f"different features in {path}. Remove one of the two rows."
        )
    return _take_rows(array, np.array([rows[0] for rows in matches]))


def _take_rows(array: FeatureArray, rows: NDArray[np.intp]) -> FeatureArray:
    """Return `array[rows]`. If that is most of `array`, it is overwritten instead of copied."""
    if not len(array) / 2 < len(rows) <= len(array):
        return array[rows]
    matrix = array.reshape(len(array), -1)
    for columns in split_range(matrix.shape[1], max(1, _BLOCK_VALUE_COUNT // len(rows))):
        matrix[: len(rows), columns] = matrix[rows, columns]
    return matrix.reshape(array.shape)[: len(rows)]


def _remove_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name
