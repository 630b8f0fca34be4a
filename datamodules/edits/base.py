"""The `Edit` interface, and measuring and limiting an edit's pixel change."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from datamodules.errors import InputError

Pixels = NDArray[np.uint8]  # (height, width, 3) RGB
Masks = NDArray[np.bool_]  # (n_objects, height, width)
SearchRanges = Mapping[str, Sequence[Any]]


class Edit(ABC):
    """An image transformation. Subclasses store each constructor argument under the same name.

    Attributes:
        name: The edit's label in result tables. Defaults to the class name in snake case.
        needs_objects: Whether the edit applies only to images with an annotated object.
        search: The default search space of `study optimize`: a (low, high) range or a sequence of
            choices per setting.
    """

    name: str | None = None
    needs_objects: bool = True
    search: ClassVar[SearchRanges] = {}

    @abstractmethod
    def __call__(self, image: Pixels, masks: Masks) -> Pixels:
        """Return the edited image. Called from several threads, with read-only arrays."""

    @property
    def label(self) -> str:
        """`name`, or the class name in snake case."""
        return self.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    def get_settings(self) -> dict[str, Any]:
        """Return the constructor arguments."""
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def describe_settings(self) -> dict[str, Any]:
        """Return the constructor arguments except `name`, as JSON values."""
        return {
            name: value if isinstance(value, str | int | float | None) else str(value)
            for name, value in self.get_settings().items()
            if name != "name"
        }

    def replace_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy in which `settings` override the constructor arguments."""
        return type(self)(**self.get_settings() | dict(settings))

    def apply_to_image(self, image: Pixels, masks: Masks) -> Pixels:
        """Call the edit, and check that it returns a uint8 array of the shape of `image`."""
        edited = np.asarray(self(image, masks))
        if edited.shape != image.shape or edited.dtype != np.uint8:
            raise InputError(
                f"The edit '{self.label}' returned {edited.dtype} of shape {edited.shape}. It must "
                f"return uint8 of the input shape, {image.shape}."
            )
        return edited


def check_fraction(owner: str, setting: str, value: object) -> None:
    """Raise `InputError` unless `value`, the `setting` of an edit or a study, is in [0, 1]."""
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InputError(f"The {setting} of '{owner}' must be from 0 to 1, but is {value}.")


def measure_change(before: Pixels, after: Pixels) -> tuple[int, float]:
    """Return the number of altered pixels, and the mean absolute difference divided by 255."""
    distance = np.maximum(before, after) - np.minimum(before, after)
    altered_count = np.count_nonzero(distance[..., 0] | distance[..., 1] | distance[..., 2])
    return int(altered_count), float(distance.sum(dtype=np.uint64)) / (255 * distance.size)


def limit_change(before: Pixels, after: Pixels, max_change: float) -> Pixels:
    """Blend `after` toward `before` until `measure_change` gives at most `max_change`."""
    if max_change >= 1 or (change := measure_change(before, after)[1]) <= max_change:
        return after
    difference = np.subtract(after, before, dtype=np.int16)
    # The cast truncates toward zero, so rounding never exceeds the limit.
    scaled = (difference * np.float32(max_change / change)).astype(np.int16)
    return (before + scaled).astype(np.uint8)
