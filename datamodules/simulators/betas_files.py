"""Writing betas in each format, with the layout that the format's own software gives them."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy
from numpy.typing import NDArray

from datamodules.grids import CiftiGrid, Grid, SurfaceGrid, VolumeGrid

# The text, the version 0x0200 and the byte order mark of a -v7.3 file
_MATLAB_HEADER = b"MATLAB 7.3 MAT-file, HDF5 schema 1.00 .".ljust(116) + bytes(8) + b"\x00\x02IM"
_STRUCTURES = {"lh": "CortexLeft", "rh": "CortexRight"}


def write_betas(path: Path, values: NDArray[Any], grid: Grid, matlab_version: str = "7.3") -> None:
    """Write (n_trials, grid.location_count) `values` as float32, in the format of `path`'s suffix.

    | Suffix | `grid` |
    |---|---|
    | .nii, .nii.gz | `VolumeGrid` |
    | .dscalar.nii, .dtseries.nii, .pscalar.nii, .ptseries.nii | `CiftiGrid` |
    | .gii | `SurfaceGrid` |
    | GLMsingle's .hdf5, .npy, and .mat in `matlab_version` 7.3 or 7 | `VolumeGrid`, `VectorGrid` |
    """
    values = np.asarray(values, np.float32)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(grid, CiftiGrid):
        _write_cifti(path, values, grid)
    elif isinstance(grid, SurfaceGrid):
        _write_gifti(path, values, grid)
    else:
        shape = grid.shape if isinstance(grid, VolumeGrid) else (grid.location_count, 1, 1)
        volumes = values.T.reshape(*shape, len(values))
        if isinstance(grid, VolumeGrid) and path.name.endswith((".nii", ".nii.gz")):
            _write_nifti(path, volumes, grid)
        else:
            _write_glmsingle(path, volumes, matlab_version)


def _write_nifti(path: Path, volumes: NDArray[np.float32], grid: VolumeGrid) -> None:
    import nibabel

    # NIfTI-1 stores the shape as int16.
    image_class: Any = nibabel.Nifti1Image if max(volumes.shape) < 2**15 else nibabel.Nifti2Image
    image = image_class(volumes, grid.affine)
    if grid.affine is not None:
        image.set_sform(grid.affine, grid.space_code)
    image.to_filename(path)


def _write_cifti(path: Path, values: NDArray[np.float32], grid: CiftiGrid) -> None:
    from nibabel.cifti2 import cifti2, cifti2_axes

    intents = {"dscalar": 3006, "dtseries": 3002, "pscalar": 3008, "ptseries": 3004}
    kind = path.name.split(".")[-2]
    trial_axis: Any = cifti2_axes.SeriesAxis(0, 1, len(values))
    if kind.endswith("scalar"):
        trial_axis = cifti2_axes.ScalarAxis([f"trial {index + 1}" for index in range(len(values))])
    image = cifti2.Cifti2Image(values, (trial_axis, grid.axis))
    image.nifti_header.set_intent(intents[kind])
    image.to_filename(path)


def _write_gifti(path: Path, values: NDArray[np.float32], grid: SurfaceGrid) -> None:
    from nibabel.gifti import gifti

    image = gifti.GiftiImage(darrays=[gifti.GiftiDataArray(trial) for trial in values])
    if grid.hemisphere:
        image.meta["AnatomicalStructurePrimary"] = _STRUCTURES[grid.hemisphere]
    image.to_filename(path)


def _write_glmsingle(path: Path, volumes: NDArray[np.float32], matlab_version: str) -> None:
    """Write the (x, y, z, n_trials) betas among some other outputs of the TYPED model."""
    maps: dict[str, NDArray[Any]] = {
        "HRFindex": np.zeros(volumes.shape[:3]),
        "R2": np.zeros(volumes.shape[:3], np.float32),
    }
    if path.suffix == ".npy":
        content: Any = {"pcnum": 0, "betasmd": np.ascontiguousarray(volumes), **maps}
        np.save(path, content)
    elif path.suffix != ".mat":
        with h5py.File(path, "w") as file:
            file.update({"betasmd": volumes, **maps})
    elif matlab_version == "7":
        scipy.io.savemat(path, {**maps, "modelmd": volumes}, do_compression=True)
    else:
        with h5py.File(path, "w", userblock_size=512) as file:
            for name, array in {**maps, "modelmd": volumes}.items():
                dataset = file.create_dataset(name, data=array.T, compression=3)
                matlab_class = "single" if array.dtype == np.float32 else "double"
                dataset.attrs["MATLAB_class"] = np.bytes_(matlab_class)
        with path.open("r+b") as stream:
            stream.write(_MATLAB_HEADER)
