"""Conversion of human ratings of circular patches (discs) to meaning maps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.errors import InputError
from datamodules.io.tables import Table, read_table
from datamodules.meaning.scenes import SceneIndex, iter_scene_rows
from numerics.maps import ImageSize, render_disc_ratings

_DISC_COLUMNS = ["x", "y", "diameter"]
_COLUMNS = [*_DISC_COLUMNS, "rating"]
# With fewer ratings, a gap in the scale may be chance.
_MIN_CHECKED_RATING_COUNT = 100


@dataclass
class RatingSettings:
    """The conversion of `ratings.csv` to maps.

    Args:
        sigma_px: Sigma of the final Gaussian blur.
        per_patch: Use only this many of each disc's first ratings. By default, all are used.
    """

    sigma_px: float = 10.0
    per_patch: int | None = None

    def __post_init__(self) -> None:
        if not self.sigma_px >= 0:
            raise InputError(f"`data.ratings.sigma_px` must be at least 0, not {self.sigma_px}.")
        if self.per_patch is not None and self.per_patch < 1:
            raise InputError(f"`data.ratings.per_patch` must be at least 1, not {self.per_patch}.")


def read_ratings(
    path: Path, sizes: Mapping[str, ImageSize], settings: RatingSettings
) -> tuple[dict[str, Callable[[], Tensor]], list[str]]:
    """Return a map loader per rated scene, and the table's names that are not keys of `sizes`.

    The table has one row per rating, with `scene`, the disc's 0-based `x` and `y`, `diameter` and
    `rating`. Discs of equal diameter form a scale, unless there is a `scale` column.
    """
    table = read_table(path, "scene", [*_COLUMNS, "scale"])
    if missing := [column for column in _COLUMNS if column not in table]:
        raise InputError(
            f"{path} lacks {', '.join(missing)}. It needs scene, {', '.join(_COLUMNS)}."
        )
    # Parse each column separately: the decimal separator may differ between columns.
    columns = {column: table.parse_decimals([column]) for column in _DISC_COLUMNS}
    _check_missing_codes(table, table.parse_measurements("rating"))
    columns["rating"] = table.parse_decimals(["rating"])
    is_invalid = ~(columns["diameter"][:, 0] > 0)
    is_invalid |= np.isnan(columns["x"][:, 0]) | np.isnan(columns["y"][:, 0])
    if is_invalid.any():
        line = table.index[int(is_invalid.argmax())]
        raise table.create_error(line, "a disc needs x, y and a diameter above 0.")
    table.check_pixel_coordinates(np.array([abs(columns[name][:]).max() for name in ("x", "y")]))
    texts = table.get_labels("scene", categorical=True)
    names = SceneIndex(sizes).match_names(texts.cat.categories, path)
    if "scale" in table:
        table.get_labels("scale", categorical=True)  # Reports an empty cell.
        scales = table.get_categorical("scale", ignore_case=True).cat.codes.to_numpy()
    else:
        scales = pd.Categorical(
            diameters := columns["diameter"].stored[:, 0], pd.unique(diameters)
        ).codes
    disc_keys = ["scale", *_DISC_COLUMNS]
    loaders: dict[str, Callable[[], Tensor]] = {}
    for name, rows in iter_scene_rows(texts, names):
        values = {column: numbers[rows, 0] for column, numbers in columns.items()}
        ratings = pd.DataFrame(values | {"scale": scales[rows]}, table.index[rows]).dropna()
        if ratings.empty:
            continue
        if settings.per_patch is not None:
            ratings = ratings.groupby(disc_keys).head(settings.per_patch)
        height, width = size = sizes[name]
        is_outside = ~(ratings["x"].between(0, width) & ratings["y"].between(0, height))
        if is_outside.any():
            message = f"the disc's center is outside '{name}', which is {width} x {height} px."
            raise table.create_error(is_outside.idxmax(), f"{message} Use the rated images.")
        discs = ratings.groupby(disc_keys, as_index=False).mean()
        means = torch.tensor(discs[_COLUMNS].to_numpy())
        scale_ids = torch.tensor(pd.factorize(discs["scale"])[0])
        loaders[name] = partial(render_disc_ratings, size, means, scale_ids, settings.sigma_px)
    return loaders, [text for text in names if names[text] is None]


def _check_missing_codes(table: Table, values: NDArray[np.float64]) -> None:
    """Reject questionnaires' one-digit missing-value codes where they lie outside the scale."""
    ratings = pd.Series(values, table.index, copy=False)
    is_code = ratings.isin([-9, -1, 9])
    low, high = ratings[~is_code].min(), ratings[~is_code].max()
    is_outside = is_code & ((ratings <= low - 2) | (ratings >= high + 2))
    # -1 is adjacent to a scale that starts at 0, but is not a step of it.
    is_outside |= (ratings == -1) & (low == 0) & (high > 1)
    if ratings.count() >= _MIN_CHECKED_RATING_COUNT and is_outside.any():
        raise table.create_error(
            is_outside.idxmax(),
            f"the rating {ratings[is_outside].iloc[0]:g} looks like a code for a missing value, as "
            f"the others run from {low:g} to {high:g}. Leave such cells empty.",
        )
