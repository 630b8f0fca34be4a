"""The grids that the `space` column of a target table names."""

import re
from pathlib import Path

import pandas as pd

from datamodules.errors import InputError, translate_errors
from datamodules.grids import VolumeGrid
from datamodules.locations import locate_targets

# Vertices per hemisphere. Each fsaverage mesh begins with the vertices of the coarser ones.
FSAVERAGE_VERTEX_COUNTS = {
    "fsaverage": 163_842,
    "fsaverage7": 163_842,
    "fsaverage6": 40_962,
    "fsaverage5": 10_242,
}
VERTEX_COUNTS = FSAVERAGE_VERTEX_COUNTS | {
    "fsLR": 32_492,
    "fsLR_4k": 4_002,
    "fsLR_8k": 7_842,
    "fsLR_32k": 32_492,
    "fsLR_59k": 59_292,
    "fsLR_164k": 163_842,
}


def find_template(space: str) -> str:
    """Return the key of `VERTEX_COUNTS` for a name such as `32k_fs_LR`, or "" if there is none."""
    name = re.sub(r"[-_. ]|den", "", space.lower())
    name = re.sub(r"^(?:fslr(\d+k)|(\d+k)fslr)$", r"fslr_\1\2", name)
    return next((template for template in VERTEX_COUNTS if template.lower() == name), "")


def read_volume_grid(
    root: Path, subject: str, targets: pd.DataFrame, nsd_mask: str
) -> VolumeGrid | None:
    """Return the volume of the targets, or None if they have none.

    The `space` column of `targets` names a NIfTI file relative to `root`, or one of NSD's volumes,
    whose grid is read from the subject's ROI file `nsd_mask`.
    """
    spaces = targets.reindex(columns=["space"])["space"].dropna().astype(str).unique().tolist()
    if len(spaces) != 1:
        return None
    path = root / spaces[0]
    if not path.name.endswith((".nii", ".nii.gz")):
        path = root / "nsddata" / "ppdata" / subject / spaces[0] / "roi" / f"{nsd_mask}.nii.gz"
        if not path.is_file():
            return None
    import nibabel
    from nibabel.filebasedimages import ImageFileError
    from nibabel.spatialimages import HeaderDataError

    problem = f"Cannot read {path}, the 'space' in targets.csv"
    errors = OSError, EOFError, ImageFileError, HeaderDataError
    with translate_errors(problem, "Give the path of a NIfTI volume.", *errors):
        image = nibabel.load(path)
    if not isinstance(image, nibabel.Nifti1Pair):
        raise InputError(f"{problem}, since it is CIFTI. Give a NIfTI volume, or fsLR.")
    grid = VolumeGrid.from_image(image)
    if len(invalid := targets["target"][locate_targets(targets, grid) < 0]):
        raise InputError(
            f"The target '{invalid.iloc[0]}' is not a voxel of {path}, whose shape is "
            f"{grid.shape}. Name the voxels x_y_z by their 0-based indices."
        )
    return grid
