"""Reading which images show which categories, from tables or from annotations."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.edits import annotations
from datamodules.edits.nsd_crops import parse_nsd_id
from datamodules.errors import InputError, format_truncated_list
from datamodules.io.table_files import find_table
from datamodules.io.tables import Table, read_table
from datamodules.readers.cortex import format_nsd_name

# The separator of each column that lists categories. Parsing "cat, dog" or "['cat']" as a single
# name would leave cats in the training set.
_SEPARATOR_PATTERNS = {"objects": r"""[\s'"]*[;,|\[\]][\s'"]*""", "category": r"\s*;\s*"}
_MISSING_VALUES = ("na", "nan", "n/a", "#n/a")
_BOOLEAN_VALUES = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "false": 0, "no": 0}


def read_table_labels(
    root: Path,
    path: Path | None,
    names: list[str],
    categories: Sequence[str],
    image_categories: Sequence[str] = (),
) -> pd.DataFrame:
    """Return a (names, categories) table of 1 (shown), 0 (not shown) and NaN (unlabeled).

    Args:
        root: The data directory, with `images.csv` or with a `category` column in its trials.
        path: A table to read instead. Its categories are the names in its columns `objects` and
            `category`, and its Boolean columns.
        names: The image names.
        categories: Matched case-insensitively.
        image_categories: Each image's category according to a spike reader. Ignored with `path`.
    """
    if path is not None and not path.is_file():
        raise InputError(f"There is no file {path}. Check `labels`.")
    paths = (
        [path] if path else [find_table(root, stem) for stem in ("images", "trials", "responses")]
    )
    tables = []
    for file in filter(None, paths):
        table = read_table(file, "image", _SEPARATOR_PATTERNS)
        columns = [name for name in table.columns if file == paths[0] or name == "category"]
        tables.append(_join_to_images(_parse_label_columns(table, columns), names, file))
    if any(image_categories) and path is None:
        column = pd.Series(list(image_categories), names).str.casefold()
        tables.append(pd.get_dummies(column[column != ""], dtype=float).reindex(names))
    if not any(len(labels.columns) for labels in tables):
        raise InputError(
            f"Found no image labels in {path or root}. Set `labels` to a table with the columns "
            "'image' and 'objects' (names separated by ;), or `annotations` to a COCO file."
        )
    labels = pd.concat(tables, axis=1).T.groupby(level=0).max().T
    return labels[annotations.resolve_categories(categories, labels.columns[labels.max() > 0])]


def read_annotation_labels(
    sources: Sequence[Path], nsd_info: Path | None, names: list[str], categories: Sequence[str]
) -> pd.DataFrame:
    """Like `read_table_labels`, but from annotations. Objects outside NSD's crop do not count."""
    by_image = annotations.read_annotations(sources, names, nsd_info)
    columns = annotations.resolve_categories(categories, annotations.list_categories(by_image))
    labels = np.full((len(names), len(columns)), np.nan)
    for (row, name), (column, category) in product(enumerate(names), enumerate(columns)):
        if name in by_image:
            entry = by_image[name].select_categories([category])
            visible = entry.render_masks(entry.crop.shape) if entry.crop else entry.objects or ()
            labels[row, column] = len(visible) > 0
    return pd.DataFrame(labels, names, columns)


def _parse_label_columns(table: Table, columns: list[str]) -> pd.DataFrame:
    """Return an indicator column per category, and a row per image in `table`."""
    indicators = [pd.DataFrame(index=table.index)]
    for name in columns:
        cells = table.get_column(name).astype(str)
        if name in _SEPARATOR_PATTERNS:
            lists = cells.str.replace(_SEPARATOR_PATTERNS[name], ";", regex=True).str.casefold()
            is_labeled = ~lists.isin(_MISSING_VALUES) & ((lists != "") | (name == "objects"))
            indicators.append(lists[is_labeled].str.get_dummies(";"))
        elif cells.str.lower().isin([*_BOOLEAN_VALUES, *_MISSING_VALUES, ""]).all():
            indicators.append(cells.str.lower().map(_BOOLEAN_VALUES).to_frame(name.casefold()))
    return pd.concat(indicators, axis=1).astype(float).groupby(table.get_labels("image")).max()


def _join_to_images(labels: pd.DataFrame, names: list[str], path: Path) -> pd.DataFrame:
    if not len(labels.columns):
        return pd.DataFrame(index=names)
    # The readers name NSD's images by id, not by file name.
    image_names, nsd_ids = set(names), {name: parse_nsd_id(name) for name in labels.index}
    aliases = {name: format_nsd_name(value) for name, value in nsd_ids.items() if value is not None}
    labels = labels.rename(index={old: new for old, new in aliases.items() if new in image_names})
    labels = labels.groupby(level=0).max()
    if not (indices := annotations.match_names(names, list(labels.index), path)):
        raise InputError(
            f"{path} lists {format_truncated_list(labels.index, 3)}, but the data's images are "
            f"{format_truncated_list(names, 3)}."
        )
    return labels.iloc[list(indices.values())].set_axis(list(indices)).reindex(names)
