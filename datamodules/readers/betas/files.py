"""Opening a file of betas in any format."""

from collections.abc import Callable
from pathlib import Path

import h5py

from datamodules.errors import InputError
from datamodules.limits import check_array_shape
from datamodules.readers.betas.base import BetasFile
from datamodules.readers.betas.gifti import open_gifti_betas
from datamodules.readers.betas.glmsingle import open_npy_betas
from datamodules.readers.betas.hdf5 import open_hdf5_betas
from datamodules.readers.betas.images import translate_read_errors
from datamodules.readers.betas.matlab import open_matlab_betas
from datamodules.readers.betas.nifti import open_image_betas

# A whole head at 0.4 mm has 1.3e8 voxels.
_MAX_LOCATION_COUNT = 200_000_000


def _open_mat_betas(path: Path) -> BetasFile:
    return open_hdf5_betas(path) if h5py.is_hdf5(path) else open_matlab_betas(path)


_OPENERS: dict[str, Callable[[Path], BetasFile]] = {
    **dict.fromkeys((".nii", ".nii.gz", ".img", ".hdr", ".mgh", ".mgz"), open_image_betas),
    ".gii": open_gifti_betas,
    **dict.fromkeys((".hdf5", ".h5"), open_hdf5_betas),
    ".mat": _open_mat_betas,
    ".npy": open_npy_betas,
}
BETAS_SUFFIXES = tuple(_OPENERS)


def open_betas(path: Path) -> BetasFile:
    """Read the header of a NIfTI, MGH, CIFTI, GIFTI or GLMsingle file."""
    suffix = next(filter(path.name.lower().endswith, BETAS_SUFFIXES), None)
    if suffix is None:
        raise InputError(
            f"{path} has none of the suffixes of betas: {', '.join(BETAS_SUFFIXES)}. Correct "
            "`data.betas`."
        )
    with translate_read_errors(path):
        file = _OPENERS[suffix](path)
    shape = file.trial_count, file.grid.location_count
    if min(shape) < 1:
        raise InputError(f"{path} has {shape[0]} trials of {shape[1]} locations. Save it again.")
    check_array_shape(path, shape, _MAX_LOCATION_COUNT)
    return file
