"""Recognizing Ventralis's files by their content, in a run directory that has no manifest."""

import base64
import json
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import h5py
import yaml
from PIL import Image

from datamodules.io.tables import read_written_table
from encoders.checkpoint import read_checkpoint
from ventralis.run import files

_EMBEDDED_SVG = re.compile(r'<figure id="(\w+)">\s*<img [^>]*svg\+xml;base64,([^"]+)"')


def recognize_files(directory: Path) -> Iterator[Path]:
    """Yield the results and reports in `directory` that Ventralis wrote."""
    for name, recognize in _RECOGNIZERS.items():
        path, is_recognized = directory / name, False
        with suppress(Exception):  # A file that its format's reader rejects is the user's.
            is_recognized = path.is_file() and recognize(path)
        if is_recognized:
            yield path
            if name == "maps.csv":
                yield from _list_maps(path)
            if name == files.METRICS:
                yield from _list_report_files(directory)


def _list_maps(table_path: Path) -> Iterator[Path]:
    scenes = read_written_table(table_path, ["scene"])["scene"]
    templates = "maps/{}.npy", "maps/{}.png", "maps_sd/{}.npy"
    names = [template.format(scene) for scene in scenes for template in templates]
    for name in ("maps/SIMULATED.txt", *names):
        if ".." not in Path(name).parts and (table_path.parent / name).is_file():
            yield table_path.parent / name


def _list_report_files(directory: Path) -> Iterator[Path]:
    if (directory / files.UNFINISHED).exists():  # The report is written once a run has finished.
        return
    report = directory / files.REPORT
    embedded = dict(_EMBEDDED_SVG.findall(_read_text(report))) if report.is_file() else {}
    for path in sorted(directory.glob("figures/*.svg")):
        text = _read_text(path)
        # Matplotlib's default metadata has a date, which the report omits.
        is_owned = "Matplotlib" in text and "<dc:date>" not in text
        if path.stem in embedded:
            is_owned = base64.b64decode(embedded[path.stem]).decode() == text
        if is_owned:
            yield path
        if (is_owned or path.stem in embedded) and path.with_suffix(".csv").is_file():
            yield path.with_suffix(".csv")
    yield from (path for pattern in files.BRAIN_FILES for path in directory.glob(pattern))


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def _has_columns(alternatives: list[set[str]], path: Path) -> bool:
    with path.open(encoding="utf-8") as file:
        header = set(file.readline().strip().split(","))
    return any(columns <= header for columns in alternatives)


def _is_config(path: Path) -> bool:
    config = yaml.safe_load(_read_text(path))
    return config["run_dir"] is None and "num_sanity_val_steps" in config["trainer"]


def _is_versioned_json(path: Path) -> bool:
    return "format_version" in json.loads(_read_text(path))


def _is_result_hdf5(path: Path) -> bool:
    with h5py.File(path) as file:
        return "simulated" in file.attrs


def _is_example_hdf5(path: Path) -> bool:
    with h5py.File(path) as file:
        return all(name.isdigit() and "scene" in group.attrs for name, group in file.items())


def _is_example_sheet(path: Path) -> bool:
    with Image.open(path, formats=["PNG"]) as sheet:
        return sheet.width % 244 == sheet.height % 184 == 0  # A tile and its gap, in pixels


def _is_submission(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith("_pred_test.npy") for name in archive.namelist())


_RECOGNIZERS: dict[str, Callable[[Path], bool]] = {
    files.CONFIG: _is_config,
    files.CHECKPOINT: lambda path: bool(read_checkpoint(path)),
    files.METRICS: _is_versioned_json,
    files.GRIDS: _is_versioned_json,
    files.SCORES: partial(_has_columns, [{"r", "left_out"}, {"fall", "far_change"}]),
    "scores_by_window.csv": partial(_has_columns, [{"window_end_ms", "r"}]),
    "rsa.csv": partial(_has_columns, [{"roi", "rsa"}]),
    "maps.csv": partial(_has_columns, [{"scene", "head", "trained_on"}]),
    **dict.fromkeys(
        (files.HELDOUT, files.VALIDATION, files.PREDICTIONS, files.TOP_IMAGES), _is_result_hdf5
    ),
    "examples.h5": _is_example_hdf5,
    "examples.png": _is_example_sheet,
    files.SUBMISSION: _is_submission,
    files.REPORT: lambda path: '<div class="muted">Ventralis report of' in _read_text(path),
}
