"""Sets of images inside an NWB file: the frames of an ImageSeries, or an Images container."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.errors import InputError, format_truncated_list, translate_errors
from datamodules.images import Stimulus, hash_pixels
from datamodules.io.decoding import convert_to_srgb
from datamodules.readers.spikes.options import NwbSettings
from datamodules.readers.spikes.pooling import format_label
from datamodules.workers import map_on_all_cores

_ORDER, _UNWARPED = "order_of_images", "unwarped"
# An image's HDF5 dataset, and its index in that dataset: empty, or the frame
Location = tuple[str, tuple[int, ...]]


@dataclass(frozen=True)
class PixelEncoding:
    """How a set's stored values map to pixels. `white_level` is the value that becomes 255."""

    white_level: float
    is_transposed: bool
    is_bgr: bool

    def decode(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        """Convert (a, b[, n_channels]) values to (height, width, 3). NaN is transparent."""
        values = np.atleast_3d(values).swapaxes(0, int(self.is_transposed))
        if self.is_bgr and values.shape[2] > 2:
            values = values[..., [2, 1, 0, 3][: values.shape[2]]]
        levels = np.nan_to_num(values * (255 / self.white_level)).round().clip(0, 255)
        pixels = levels.astype(np.uint8)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if (is_missing := np.isnan(values).any(2)).any():
            alpha = np.asarray(image.convert("RGBA").getchannel("A")) * ~is_missing
            image.putalpha(Image.fromarray(alpha))
        return np.array(convert_to_srgb(image, None))


@dataclass(frozen=True, kw_only=True)
class NwbStimulus(Stimulus):
    """An image in an NWB file. Its `digest` is the `pixel_digest` of a lossless file of it."""

    location: Location
    encoding: PixelEncoding

    def __post_init__(self) -> None:
        vars(self)["pixel_digest"] = self.digest

    def decode(self, size_px: int) -> NDArray[np.uint8]:
        """Read the (height, width, 3) pixels."""
        return self.encoding.decode(_read_values(self.path, self.location))


@dataclass(frozen=True)
class ImageSet:
    """The images of one container. It holds no open file, so worker processes can use it.

    Attributes:
        path: The NWB file.
        name: The HDF5 path of the pixels.
        names: Each image's name; its index from `first_index` if the file gives none.
        locations: Per image.
        has_names: Whether the file names the images.
        has_order: Whether the file defines the order of `names`.
        is_8_bit: Whether all images are uint8.
        declares_width_first: Whether the metadata gives the first axis as the images' width.
    """

    path: Path
    name: str
    names: list[str]
    locations: list[Location]
    has_names: bool
    has_order: bool
    is_8_bit: bool
    declares_width_first: bool = False

    def open_stimuli(self, indices: Iterable[int], settings: NwbSettings) -> dict[int, Stimulus]:
        """Hash the pixels of the images at `indices`, and return them by index."""
        if self.declares_width_first and settings.image_axes is None:
            raise InputError(
                f"The metadata of {self.name} in {self.path} gives its first image axis as the "
                "width, but most files store rows first. Set `data.nwb.image_axes` to 'yx' if a "
                "frame is upright in matplotlib's imshow, or to 'xy' if it must be transposed."
            )
        white_level = 255 if self.is_8_bit else self._find_white_level()
        encoding = PixelEncoding(white_level, settings.image_axes == "xy", settings.bgr)

        def open_stimulus(index: int) -> Stimulus:
            location = self.locations[index]
            digest = hash_pixels(encoding.decode(_read_values(self.path, location)))
            name = self.names[index]
            return NwbStimulus(name, self.path, digest, location=location, encoding=encoding)

        distinct = sorted(set(indices))
        return dict(zip(distinct, map_on_all_cores(open_stimulus, distinct), strict=True))

    def _find_white_level(self) -> float:
        """Infer the range from the whole set, since a single image may be dark."""
        low, high, is_float = 0.0, 0.0, False
        for location in self.locations:
            values = _read_values(self.path, location)
            low = float(np.fmin(low, np.fmin.reduce(values, None)))
            high = float(np.fmax(high, np.fmax.reduce(values, None)))
            is_float |= values.dtype.kind == "f"
        # By white level, the maxima that identify it. Others may be z-scores, or have 12 bits.
        maxima = {1: (0, 1.001), 255: (16, 255.5)}
        maxima |= {} if is_float else {65535: (2**14, 65535)}
        for white_level, (minimum, maximum) in maxima.items():
            if low >= -white_level / 1000 and minimum <= high <= maximum:
                return white_level
        raise InputError(
            f"The pixels of {self.name} in {self.path} range from {low:g} to {high:g}, so black "
            "and white are unknown. Store them from 0 to 1, 255 or 65535, or add them to images/."
        )


def is_image_container(node: h5py.HLObject | None) -> bool:
    """Return whether an HDF5 object is an Images container, or a series that stores frames."""
    if not isinstance(node, h5py.Group):
        return False
    if node.attrs.get("neurodata_type") in ("Images", b"Images"):
        return any(map(_is_image, node.values()))
    data = node.get("data")
    return isinstance(data, h5py.Dataset) and data.ndim in (3, 4) and bool(data.size)


def read_image_set(path: Path, group: h5py.Group, settings: NwbSettings) -> ImageSet:
    """List the images of a group for which `is_image_container` is true."""
    if not isinstance(group.get("data"), h5py.Dataset) or group["data"].ndim < 3:
        # The Allen Institute's later files have the unwarped images in a second container.
        sibling = group.file.get(f"{group.name}_{_UNWARPED}")
        return _read_collection(path, group if settings.warped or sibling is None else sibling)
    data = group[_UNWARPED if _UNWARPED in group and not settings.warped else "data"]
    if data.ndim == 4 and data.shape[3] not in (1, 3, 4):
        raise InputError(
            f"{data.name} in {path} has the shape {data.shape}, but must have the axes frames, "
            "rows, columns, and optionally 1, 3 or 4 channels."
        )
    # AllenSDK names frame i in control_description[control[i]].
    controls, descriptions = (group.get(key, ())[:] for key in ("control", "control_description"))
    has_names = sorted(controls) == list(range(len(descriptions))) and len(controls) == len(data)
    indices = np.arange(len(data)) + (settings.first_index or 0)
    names = [descriptions[control] for control in controls] if has_names else indices.tolist()
    elongation = np.sign(data.shape[1] - data.shape[2])
    extents = (
        group[key][:2].astype(float) for key in ("dimension", "field_of_view") if key in group
    )
    return ImageSet(
        path,
        data.name,
        list(map(format_label, names)),
        [(data.name, (frame,)) for frame in range(len(data))],
        has_names,
        has_order=True,
        is_8_bit=data.dtype == np.uint8,
        declares_width_first=any(elongation * (extent[0] - extent[-1]) > 0 for extent in extents),
    )


def remove_suffix(name: str) -> str:
    """Remove a file extension, such as `.png`, from an image's name."""
    suffix = PurePosixPath(name).suffix
    return name.removesuffix(suffix) if suffix[1:].isalpha() else name


def _read_collection(path: Path, group: h5py.Group) -> ImageSet:
    # Keyed by object, because HDF5 searches the whole file for the name of a reference's target.
    keys = {node: key for key, node in group.items() if _is_image(node)}
    images = [group.file[item] for item in group[_ORDER][:]] if _ORDER in group else list(keys)
    if any(image not in keys for image in images):
        raise InputError(
            f"{group.name}/{_ORDER} in {path} lists images other than "
            f"{format_truncated_list(keys.values())}. Store all images in that container."
        )
    return ImageSet(
        path,
        group.name,
        [format_label(keys[image]) for image in images],
        [(f"{group.name}/{keys[image]}", ()) for image in images],
        has_names=True,
        has_order=_ORDER in group,
        is_8_bit=all(image.dtype == np.uint8 for image in images),
    )


def _is_image(node: h5py.HLObject | None) -> bool:
    return isinstance(node, h5py.Dataset) and node.ndim in (2, 3)


def _read_values(path: Path, location: Location) -> NDArray[Any]:
    problem = f"Cannot read {location[0]} in {path}"
    with translate_errors(problem, "Copy it again.", OSError, KeyError), h5py.File(path) as file:
        return np.asarray(file[location[0]][location[1]])
