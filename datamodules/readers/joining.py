"""Joining trials to image files by name."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from datamodules.copies import merge_copies
from datamodules.errors import InputError, format_truncated_list
from datamodules.images import Stimulus
from datamodules.io.image_files import find_images, open_stimuli

# The distinct images, each trial's index into them, and the names of the merged copies.
JoinedImages = tuple[list[Stimulus], Tensor, list[str]]


def normalize_image_names(names: "pd.Series[str]") -> "pd.Series[str]":
    """Convert relative paths to POSIX form, without a leading `./`."""
    return names.str.replace("\\", "/").str.removeprefix("./")


def join_images(
    names: "pd.Series[str]",
    directory: Path,
    create_error: Callable[[object, str], InputError],
    by_stem: bool = False,
) -> JoinedImages:
    """Open the images that the trials name, and merge those with identical pixels.

    `names` is indexed by each trial's location, such as its line number, which `create_error`
    receives with a problem. With `by_stem`, a name may omit its suffix if its stem is unique.
    """
    name_indices, first_names = pd.factorize(names)[0], names.drop_duplicates().astype(object)
    paths, names = find_images(directory), normalize_image_names(first_names)
    if by_stem:
        stems = {name: name.rpartition(".")[0] for name in paths}
        counts = Counter(stems.values())
        name_by_stem = {stem: name for name, stem in stems.items() if counts[stem] == 1}
        names = names.map(lambda name: name if name in paths else name_by_stem.get(name, name))
    if len(missing := names[~names.isin(paths)]):
        raise create_error(
            missing.index[0],
            f"{directory} has no image called {format_truncated_list(missing.unique())}. Add the "
            f"files, or correct the names; a valid name is '{next(iter(paths))}'.",
        )
    used_paths = {name: paths[name] for name in sorted(names.unique())}
    stimuli, index_by_name, copies = merge_copies(open_stimuli(used_paths))
    image_indices = torch.tensor([index_by_name[name] for name in names.tolist()])
    return stimuli, image_indices[torch.from_numpy(name_indices)], copies
