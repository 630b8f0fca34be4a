"""Assigning images to the training and test sets of `study holdout`."""

import numpy as np
import pandas as pd

from datamodules import InputError, ResponseDataModule
from numerics.folds import assign_folds
from numerics.pearson import MIN_PAIRS

CONDITIONS = ("unseen", "seen")


def create_holdout_splits(
    data: ResponseDataModule, labels: "pd.Series[float]", max_test_count: int, fold_count: int
) -> pd.DataFrame:
    """Return a row per image, with `in_category` and each condition's split and training fold.

    Args:
        data: Loaded for a fit.
        labels: Named after the category. Per image, 1 if it shows the category, else 0 or NaN.
        max_test_count: The test set has this many images, or half of the category if that is less.
        fold_count: The number of disjoint subsets of each training set; 0 for none.
    """
    category, category_size = labels.name, int(labels.sum())
    if category_size < 2 * MIN_PAIRS:
        raise InputError(
            f"Only {category_size} images show '{category}', but a held-out category needs "
            f"{2 * MIN_PAIRS}. Choose another category."
        )
    is_presented = np.zeros((len(labels), len(data.recording.subjects)), bool)
    for column, subject in zip(is_presented.T, data.recording.subjects, strict=True):
        column[subject.rows.numpy()] = True
    # A stratum is the set of subjects who saw an image.
    strata = np.unique(is_presented, axis=0, return_inverse=True)[1]
    order = assign_folds(data.names, len(labels), f"holdout {data.seed} {category}").numpy()
    table = pd.DataFrame({"in_category": labels, "stratum": strata, "order": order})
    table = table.rename_axis("image").sort_values("order")
    test_count = min(max_test_count, category_size // 2)
    is_test = (table["in_category"] == 1) & (table["in_category"].cumsum() <= test_count)

    is_train = {"unseen": table["in_category"] == 0}
    # Shuffle again: in the first order, the category's remaining images all come late.
    order = assign_folds(list(table.index), len(table), f"training {data.seed} {category}").numpy()
    table["order"] = order
    ranks = table[table["in_category"].notna() & ~is_test].groupby("stratum")["order"].rank()
    # Equal sizes per stratum give each subject equally many training images in both conditions.
    stratum_sizes = is_train["unseen"].groupby(table["stratum"]).transform("sum")
    is_train["seen"] = ranks.reindex(table.index) <= stratum_sizes

    splits, subset_count = table[["in_category"]].astype("Int64"), max(1, fold_count)
    for condition in CONDITIONS:
        splits[condition] = np.select([is_test, is_train[condition]], ["test", "train"], "unused")
        names = list(splits.index[is_train[condition]])
        folds = pd.Series(0, names)
        if len(names) >= subset_count > 1:
            folds[:] = assign_folds(names, subset_count, f"folds {data.seed}").numpy()
        counts = pd.DataFrame(is_presented, data.names).loc[names].groupby(folds).sum()
        if len(counts) < subset_count or counts.to_numpy().min() < MIN_PAIRS:
            raise InputError(
                f"Without '{category}' only {len(names)} images remain, but every subject needs "
                f"{MIN_PAIRS} in each of {subset_count} folds. Lower --folds, or choose another "
                "category."
            )
        if fold_count:
            splits[f"{condition}_fold"] = (folds + 1).astype("Int64")
    return splits.loc[data.names]
