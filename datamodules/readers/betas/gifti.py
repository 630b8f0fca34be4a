"""Betas in GIFTI files. nibabel's parser would hold all arrays, and is slowed by their text."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, XMLPullParser

import numpy as np
import pybase64
from numpy.typing import NDArray

from datamodules.errors import InputError
from datamodules.grids import SurfaceGrid
from datamodules.readers.betas.base import BetasFile, Tile
from datamodules.readers.betas.streams import (
    CHUNK_BYTES,
    check_numeric,
    inflate_chunks,
    open_chunk_stream,
    read_tiles,
)

_DATA_TAG = b"<Data>"
_MARKUP_BYTES = 2**14
_WHITESPACE = b" \t\r\n"
_HEMISPHERES = {"CortexLeft": "lh", "CortexRight": "rh"}
_STRUCTURE_PATH = "MetaData/MD[Name='AnatomicalStructurePrimary']/Value"
_NON_BETA_INTENTS = ("POINTSET", "TRIANGLE", "NODE_INDEX", "LABEL")


@dataclass(frozen=True, eq=False)
class GiftiBetas(BetasFile):
    """One array of (vertices,) per trial, or one of (vertices, trials)."""

    def iterate_tiles(self, is_required: NDArray[np.bool_]) -> Iterator[Tile]:
        """Yield the tiles of one array after another."""
        first_trial, vertex_count = 0, self.grid.location_count
        with self.path.open("rb") as file:
            for _, array in _iterate_arrays(file):
                shape = _get_shape(self.path, array)
                if shape[1] != vertex_count:
                    raise InputError(
                        f"{self.path} has arrays of {vertex_count:,} and of {shape[1]:,} vertices. "
                        "Save one file per hemisphere, with betas alone."
                    )
                if (last_trial := first_trial + shape[0]) > self.trial_count:
                    raise ValueError(f"it has more than the {self.trial_count} declared trials")
                for tile in self._read_array(file, array, shape):
                    yield tile._replace(first_trial=first_trial + tile.first_trial)
                first_trial = last_trial
        if first_trial != self.trial_count:
            raise EOFError(f"it has {first_trial} of the {self.trial_count} declared trials")

    def _read_array(
        self, file: io.BufferedIOBase, array: Element, shape: tuple[int, int]
    ) -> Iterator[Tile]:
        from nibabel.gifti.util import array_index_order_codes, gifti_endian_codes
        from nibabel.nifti1 import data_type_codes

        byte_order = gifti_endian_codes.byteorder[array.attrib["Endian"]]
        native_dtype: Any = data_type_codes.dtype[array.attrib["DataType"]]
        dtype = native_dtype.newbyteorder(byte_order)
        check_numeric(self.path, dtype)
        order = array_index_order_codes.npcode[array.attrib["ArrayIndexingOrder"]]
        is_trial_major = shape[0] == 1 or order == "F"
        if path := _get_external_path(self.path, array):
            with path.open("rb") as external_file:
                external_file.seek(int(array.get("ExternalFileOffset") or 0))
                yield from read_tiles(external_file, shape, dtype, is_trial_major)
            return
        text = _read_text(file)
        stream = open_chunk_stream(_decode_text(text, _get_encoding(array), dtype))
        yield from read_tiles(stream, shape, dtype, is_trial_major)
        # This also verifies the checksum, and leaves `file` at the closing tag.
        if stream.read(1) or b"".join(text).strip(_WHITESPACE + b"="):
            raise ValueError("an array has more values than its dimensions declare")


def open_gifti_betas(path: Path) -> BetasFile:
    """Read the XML up to the values of the first array."""
    with path.open("rb") as file:
        arrays = _iterate_arrays(file)
        root, array = next(arrays, (None, None))
        if root is None or array is None:
            raise ValueError("it has no data arrays")
        # Without values in it, the whole XML is cheap to read.
        others = [other for _, other in arrays] if _get_external_path(path, array) else []
    data_paths = {_get_external_path(path, element) for element in (array, *others)}
    trials_per_array, vertex_count = _get_shape(path, array)
    structure = root.findtext(_STRUCTURE_PATH) or array.findtext(_STRUCTURE_PATH) or ""
    grid = SurfaceGrid(vertex_count, _HEMISPHERES.get(structure.strip(), ""))
    trial_count = trials_per_array * int(root.attrib["NumberOfDataArrays"])
    return GiftiBetas(path, grid, trial_count, data_paths=tuple(sorted(filter(None, data_paths))))


def _iterate_arrays(file: io.BufferedIOBase) -> Iterator[tuple[Element, Element]]:
    """Yield the root and each `DataArray`, with `file` at the array's text, which the caller reads.

    The XML parser sees only the markup between the texts.
    """
    parser: Any = XMLPullParser(["start"])
    elements: dict[str, Element] = {}
    while markup := file.read(_MARKUP_BYTES):
        if (index := markup.find(_DATA_TAG)) >= 0:
            byte_count = index + len(_DATA_TAG)
        else:  # The tag may start in the last bytes.
            byte_count = len(markup) - len(_DATA_TAG) * (len(markup) == _MARKUP_BYTES)
        file.seek(byte_count - len(markup), io.SEEK_CUR)
        parser.feed(markup[:byte_count])
        for _, element in parser.read_events():
            elements[element.tag] = element
            if element.tag == "Data":
                yield elements["GIFTI"], elements["DataArray"]
    parser.close()


def _get_shape(path: Path, array: Element) -> tuple[int, int]:
    """Return the array's numbers of trials and vertices."""
    if (intent := array.get("Intent", "")).removeprefix("NIFTI_INTENT_") in _NON_BETA_INTENTS:
        raise InputError(
            f"{path} has an array of {intent}, but betas need a value per vertex in every array. "
            "Correct `data.betas`, or save the betas alone and for all vertices."
        )
    axes = range(int(array.attrib["Dimensionality"]))
    vertex_count, *sizes = (int(array.attrib[f"Dim{axis}"]) for axis in axes)
    if vertex_count == 1:  # A row vector
        return 1, prod(sizes)
    if sum(size > 1 for size in sizes) > 1:
        raise ValueError(f"it has an array of {len(axes)} axes")
    return prod(sizes), vertex_count


def _get_encoding(array: Element) -> str:
    """Return `ASCII`, `B64BIN`, `B64GZ` or `External`, each of which has several spellings."""
    from nibabel.gifti.util import gifti_encoding_codes

    return str(gifti_encoding_codes.label[array.attrib["Encoding"]])


def _get_external_path(path: Path, array: Element) -> Path | None:
    if _get_encoding(array) != "External":
        return None
    if not (external_path := path.parent / array.attrib["ExternalFileName"]).is_file():
        raise InputError(f"{path} keeps its values in {external_path}, which is missing. Copy it.")
    return external_path


def _read_text(file: io.BufferedIOBase) -> Iterator[bytes]:
    """Yield the bytes up to the next tag, and leave `file` there."""
    while chunk := file.read(CHUNK_BYTES // 8):
        if (index := chunk.find(b"<")) >= 0:
            file.seek(index - len(chunk), io.SEEK_CUR)
            yield chunk[:index]
            return
        yield chunk


def _decode_text(text: Iterator[bytes], encoding: str, dtype: np.dtype[Any]) -> Iterator[bytes]:
    match encoding:
        case "ASCII":
            values = np.fromstring(b"".join(text), dtype.newbyteorder("="), sep=" ")
            return iter([values.astype(dtype).tobytes()])
        case "B64BIN":
            return _decode_base64(text)
        case "B64GZ":
            return inflate_chunks(_decode_base64(text))
    raise ValueError(f"its encoding '{encoding}' is unknown")


def _decode_base64(text: Iterator[bytes]) -> Iterator[bytes]:
    remainder = b""
    for chunk in text:
        if any(character in chunk for character in _WHITESPACE):
            chunk = chunk.translate(None, _WHITESPACE)
        chunk = remainder + chunk
        stop = len(chunk) // 4 * 4
        yield pybase64.b64decode(memoryview(chunk)[:stop], validate=True)
        remainder = chunk[stop:]
