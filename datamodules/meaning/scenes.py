"""Scenes, and the lookup of a scene by the name that a table or a file gives it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from posixpath import basename, splitext

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.copies import link_copies
from datamodules.errors import InputError, format_truncated_list
from datamodules.images import FULL_SIZE_PX, Stimulus
from datamodules.io.image_files import IMAGE_SUFFIXES
from datamodules.meaning.padding import Box, create_full_box, find_content_box
from datamodules.threads import map_in_threads
from numerics.maps import ImageSize


@dataclass(frozen=True)
class Scene:
    """An image and its metadata. Pixels and maps are loaded on demand.

    Attributes:
        name: The image's name without its extension.
        size: Height and width in pixels.
        content_box: The scored region, which excludes any padding bars.
        image: None if the data has only maps.
        category: In lower case, or empty.
        split: `train`, `val` or `test`.
        map_loader: Returns the human meaning map; None if the scene has no map.
    """

    name: str
    size: ImageSize
    content_box: Box = field(compare=False)
    image: Stimulus | None
    category: str = ""
    split: str = "train"
    map_loader: Callable[[], Tensor] | None = field(default=None, compare=False)

    @property
    def stimulus(self) -> Stimulus:
        """`image`, for callers that cannot work without it."""
        if self.image is None:
            raise InputError(f"The scene '{self.name}' has no image. Add it to images/.")
        return self.image

    @property
    def content_size(self) -> ImageSize:
        """Height and width of `content_box`."""
        rows, columns = self.content_box
        return rows.stop - rows.start, columns.stop - columns.start

    @property
    def scored_fraction(self) -> float:
        """The fraction of the pixels that are not padding."""
        return prod(self.content_size) / prod(self.size)

    def load_pixels(self) -> Tensor:
        """Decode the image as (height, width, 3) uint8."""
        return load_pixel_tensor(self.stimulus)

    def load_human_map(self) -> Tensor | None:
        """Load the (height, width) float32 map, with NaN on padding and unrated pixels."""
        return None if self.map_loader is None else self.mask_padding(self.map_loader())

    def mask_padding(self, values: Tensor) -> Tensor:
        """Return a (height, width) map with NaN outside `content_box`."""
        if self.scored_fraction == 1:
            return values
        masked = torch.full_like(values, torch.nan)
        masked[self.content_box] = values[self.content_box]
        return masked


def load_pixel_tensor(stimulus: Stimulus) -> Tensor:
    """Decode an image at full size, as (height, width, 3) uint8."""
    return torch.from_numpy(stimulus.decode(FULL_SIZE_PX))


def create_scenes(
    stimuli: Sequence[Stimulus], find_padding: bool = False, keep_directories: bool = False
) -> list[Scene]:
    """Create one scene per stimulus, in order. The stimuli may be files or in memory.

    Args:
        stimuli: The images. Their names, which `predict` uses as file names, must be unique.
        find_padding: Detect padding bars, and exclude them from `content_box`.
        keep_directories: Whether the names are paths below one directory. If so they are kept
            whole, and if all have a subdirectory, it is the category. Else base names are used.
    """
    names = [image.name if keep_directories else Path(image.name).name for image in stimuli]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"Several images are named {format_truncated_list(duplicates)}. Maps are stored by "
            "name, so rename them, or pass a directory that has them in subdirectories."
        )
    has_categories = all("/" in name for name in names)

    def create_scene(item: tuple[str, Stimulus]) -> Scene:
        name, stimulus = item
        pixels = load_pixel_tensor(stimulus)
        size = pixels.shape[0], pixels.shape[1]
        content_box = find_content_box(pixels) if find_padding else create_full_box(size)
        category = name.partition("/")[0].lower() if has_categories else ""
        return Scene(name, size, content_box, stimulus, category)

    items = zip(derive_scene_names(names), link_copies(stimuli), strict=True)
    return list(map_in_threads(create_scene, list(items)))


def derive_scene_names(image_names: Iterable[str]) -> list[str]:
    """Strip the extensions, except from names that would then collide, ignoring case."""
    stems = {name: splitext(name)[0] for name in image_names}
    # A name without an extension must not collide with itself.
    counts = Counter(key.casefold() for pair in stems.items() for key in set(pair))
    return [stem if counts[stem.casefold()] == 1 else name for name, stem in stems.items()]


class SceneIndex:
    """Resolves the scene names in tables and file paths. `source` arguments are for messages.

    A name may differ from the scene's by an image extension, by case, or by leading directories,
    as long as it matches only one scene.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._exact_names = set(self.names)
        self._names_by_basename: defaultdict[str, list[str]] = defaultdict(list)
        for name in self.names:
            self._names_by_basename[basename(_normalize_name(name))].append(name)

    def find_scene(self, text: str, source: Path) -> str | None:
        """Return the name of the scene that `text` refers to, or None."""
        if text in self._exact_names:
            return text
        query = _normalize_name(text)
        candidates = self._names_by_basename.get(basename(query), ())
        paths = {name: _normalize_name(name) for name in candidates}
        matches = [name for name, path in paths.items() if path == query] or [
            name for name, path in paths.items() if path.endswith(query) or query.endswith(path)
        ]
        if len(matches) > 1:
            raise InputError(
                f"'{text}' in {source} matches several scenes: {format_truncated_list(matches)}. "
                "Use the full name."
            )
        return matches[0] if matches else None

    def match_names(self, texts: Iterable[str], source: Path) -> dict[str, str | None]:
        """Map each distinct text to its scene's name or to None. At least one must match."""
        names = {text: self.find_scene(text, source) for text in dict.fromkeys(texts)}
        if not any(names.values()):
            raise InputError(
                f"{source} names none of the scenes: it has "
                f"{format_truncated_list(names, 3) or 'nothing'}, and the scenes are named "
                f"{format_truncated_list(self.names, 3)}. Correct the names."
            )
        return names

    def match_files(
        self, paths: Mapping[str, Path], source: Path
    ) -> tuple[dict[str, Path], list[str]]:
        """Return `paths` keyed by scene name, and the keys that match no scene."""
        names = self.match_names(paths, source)
        files: dict[str, Path] = {}
        for text, name in names.items():
            if name is not None and files.setdefault(name, path := paths[text]) != path:
                raise InputError(f"Both {files[name]} and {path} are for '{name}'. Remove one.")
        return files, [text for text, name in names.items() if name is None]


def iter_scene_rows(
    texts: "pd.Series[str]", names: Mapping[str, str | None]
) -> Iterator[tuple[str, NDArray[np.intp]]]:
    """Yield each scene's name, in sorted order, and the ascending indices of its rows.

    `texts` is a table's categorical scene column, and `names` is from `SceneIndex.match_names`.
    """
    scenes = pd.Categorical([names[text] for text in texts.cat.categories])
    codes = scenes.codes[texts.cat.codes.to_numpy()]
    order = codes.argsort(kind="stable")
    edges = codes[order].searchsorted(np.arange(len(scenes.categories), dtype=codes.dtype))
    yield from zip(scenes.categories, np.split(order, edges)[1:], strict=True)


def _normalize_name(name: str) -> str:
    """Fold case and drop an image extension. The leading slash anchors suffix matches."""
    path = name.replace("\\", "/").removeprefix("./").casefold()
    stem, suffix = splitext(path)
    return "/" + (stem if suffix in IMAGE_SUFFIXES else path)
