"""Opening neuroimaging files with nibabel, which is imported on demand."""

import struct
import zlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

from isal.isal_zlib import error as IsalError

from datamodules.errors import InputError, translate_errors

_READ_ERRORS: tuple[Any, ...] = (
    *(OSError, EOFError, ValueError, LookupError, TypeError),
    *(struct.error, zlib.error, IsalError, ExpatError, ParseError),
)
_CIFTI_EXTENSION_CODE = 32


def translate_read_errors(path: Path) -> AbstractContextManager[None]:
    """Raise `InputError` if `path` is missing, or if the block fails to read it."""
    from nibabel.cifti2.cifti2 import Cifti2HeaderError
    from nibabel.filebasedimages import ImageFileError
    from nibabel.spatialimages import HeaderDataError
    from scipy.io.matlab import MatReadError

    if not path.is_file():
        raise InputError(f"{path} is missing. Copy or download it again.")
    problem = f"Cannot read {path}, which has {path.stat().st_size:,} bytes"
    fix = "The file may be partial or corrupt. Download or copy it again."
    library_errors = Cifti2HeaderError, ImageFileError, HeaderDataError, MatReadError
    return translate_errors(problem, fix, *_READ_ERRORS, *library_errors)


def load_image(path: Path) -> Any:
    """Return nibabel's NIfTI, CIFTI, GIFTI or MGH image.

    Except in GIFTI the values stay on disk, so read them within `translate_read_errors`.
    """
    import nibabel

    with translate_read_errors(path):
        if not is_cifti(path):
            return nibabel.load(path, mmap=False)
        proxy, extension, nifti_header = read_cifti_headers(path)
        # Connectome Workbench may leave the unused voxel sizes at 0, which nibabel 5.5 rejects.
        nifti_header["pixdim"] = 1
        return nibabel.Cifti2Image(proxy, extension.get_content(), nifti_header)


def is_cifti(path: Path) -> bool:
    """Return whether `path` is a NIfTI-2 file with one of CIFTI's intent codes."""
    import nibabel

    return nibabel.Cifti2Image.path_maybe_image(path)[0]


def read_cifti_headers(path: Path) -> tuple[Any, Any, Any]:
    """Return a CIFTI file's (n_maps, n_locations) array proxy, XML extension and NIfTI header."""
    from nibabel import Nifti2Header
    from nibabel.arrayproxy import ArrayProxy
    from nibabel.openers import ImageOpener

    with ImageOpener(str(path)) as file:
        header: Any = Nifti2Header.from_fileobj(file, check=False)
    extension = header.extensions[header.extensions.get_codes().index(_CIFTI_EXTENSION_CODE)]
    proxy = ArrayProxy(str(path), header, mmap=False)
    return proxy.reshape(proxy.shape[4:]), extension, header
