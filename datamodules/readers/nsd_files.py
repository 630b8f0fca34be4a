"""Reading NSD's HDF5, NIfTI and MGH files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from datamodules.grids import VolumeGrid
from datamodules.readers.betas.base import BetasFile
from datamodules.readers.betas.files import open_betas
from datamodules.readers.betas.glmsingle import Layout
from datamodules.readers.betas.hdf5 import describe_dataset
from datamodules.readers.betas.images import load_image, translate_read_errors

# Volume betas are stored as integers: percent signal change times this factor.
STEPS_PER_PERCENT = 300


@contextmanager
def open_hdf5(path: Path, name: str) -> Iterator[h5py.Dataset]:
    """Open the dataset `name` of an HDF5 file; raise `InputError` if the file is corrupt."""
    with translate_read_errors(path), h5py.File(path) as file:
        yield file[name]


def read_map(path: Path) -> NDArray[Any]:
    """Read a volume as (x, y, z), or a surface as (n_vertices, 1, 1)."""
    with translate_read_errors(path):
        values = np.asarray(load_image(path).dataobj)
    return values.reshape(-1, 1, 1) if values.size == max(values.shape) else values


def open_session_file(path: Path) -> BetasFile:
    """Read the header of a session's betas."""
    if path.suffix != ".hdf5":
        return open_betas(path)
    with open_hdf5(path, "betas") as betas:
        trial_count, z, y, x = map(int, betas.shape)  # MATLAB writes the axes in reverse order.
        return describe_dataset(Layout(path, VolumeGrid((x, y, z)), trial_count), betas, "F")


def get_steps_per_percent(path: Path) -> int:
    """Return the stored value of 1% signal change in the session file `path`."""
    return 1 if path.suffix in (".mgh", ".mgz") else STEPS_PER_PERCENT
