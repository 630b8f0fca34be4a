"""Betas in NIfTI, MGH and CIFTI files, whose headers nibabel reads."""

from functools import lru_cache, partial
from itertools import product
from math import prod
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from datamodules.errors import InputError
from datamodules.grids import CiftiGrid, Grid, SurfaceGrid, VolumeGrid
from datamodules.readers.arrays import check_file_size
from datamodules.readers.betas.base import BetasFile
from datamodules.readers.betas.images import is_cifti, load_image, read_cifti_headers
from datamodules.readers.betas.streams import StreamedBetas, check_numeric, open_gzip, open_raw

# The types of the trial axis and of the location axis
_CIFTI_TYPES = set(product(("SCALARS", "SERIES"), ("BRAIN_MODELS", "PARCELS")))


def open_image_betas(path: Path) -> BetasFile:
    """Open a CIFTI file, or a volume with one trial or with one further axis of trials."""
    if is_cifti(path):
        return _open_cifti(path)
    image = load_image(path)
    shape = tuple(map(int, image.shape))
    # AFNI puts a bucket's volumes on the fifth axis.
    if len(shape) < 3 or sum(size > 1 for size in shape[3:]) > 1:
        raise InputError(
            f"{path} has the shape {shape}, but betas need (x, y, z, trials). Save it in that "
            "shape, or correct `data.betas`."
        )
    # FreeSurfer stores values on a surface as a volume of (vertices, 1, 1).
    is_surface = path.suffix.lower() in (".mgh", ".mgz") and shape[1:3] == (1, 1)
    grid = SurfaceGrid(shape[0]) if is_surface else VolumeGrid.from_image(image)
    return _create_betas(path, grid, prod(shape[3:]), image.dataobj)


def _open_cifti(path: Path) -> BetasFile:
    proxy, extension, _ = read_cifti_headers(path)
    root = ElementTree.fromstring(extension.content.rstrip(b"\0"))
    maps = {item.get("AppliesToMatrixDimension"): item for item in root.iter("MatrixIndicesMap")}
    types = [maps[key].attrib["IndicesMapToDataType"] for key in sorted(maps, key=str)]
    types = [name.removeprefix("CIFTI_INDEX_TYPE_") for name in types]
    if tuple(types) not in _CIFTI_TYPES:
        raise InputError(
            f"{path} has axes of {' and '.join(types)}, but betas need a CIFTI-2 dscalar, "
            "dtseries, pscalar or ptseries file. Correct `data.betas`."
        )
    grid = _parse_cifti_grid(ElementTree.tostring(maps["1"]))
    trial_count, location_count = map(int, proxy.shape)
    if location_count != grid.location_count:
        raise ValueError(f"its XML describes {grid.location_count} of {location_count} locations")
    return _create_betas(path, grid, trial_count, proxy)


@lru_cache(1)
def _parse_cifti_grid(map_xml: bytes) -> CiftiGrid:
    """Parse a `MatrixIndicesMap`. That takes longer than reading a run, and all runs share it."""
    from nibabel.cifti2.parse_cifti2 import Cifti2Extension

    xml = b'<CIFTI Version="2"><Matrix>%b</Matrix></CIFTI>' % map_xml
    return CiftiGrid(Cifti2Extension.from_bytes(xml).get_content().get_axis(1))


def _create_betas(path: Path, grid: Grid, trial_count: int, proxy: Any) -> BetasFile:
    """Describe the Fortran-ordered array of nibabel's `proxy`."""
    check_numeric(path, proxy.dtype)
    data_path, offset = Path(proxy.file_like), int(proxy.offset)
    is_compressed = data_path.suffix.lower() in (".gz", ".mgz")
    if not is_compressed:
        value_count = trial_count * grid.location_count
        check_file_size(data_path, offset + proxy.dtype.itemsize * value_count)
    slope, intercept = float(proxy.slope), float(proxy.inter)
    return StreamedBetas(
        path,
        grid,
        trial_count,
        partial(open_gzip if is_compressed else open_raw, data_path),
        offset,
        proxy.dtype,
        is_trial_major=not isinstance(grid, CiftiGrid),
        scaling=(slope, intercept),
        volume_order="F",
        data_paths=(data_path,),
        # The margin covers the header's float32 rounding of the slope and the intercept.
        zero_tolerance=0.51 * abs(slope) if proxy.dtype.kind in "iu" else 0,
    )
