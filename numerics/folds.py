"""Assignment of samples to cross-validation folds."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor


def assign_folds(names: Sequence[str], fold_count: int, seed: int | str) -> Tensor:
    """Return (len(names),) fold indices that depend only on the set of names and on `seed`.

    Equal names share a fold, and the folds' counts of unique names differ by at most one. The
    permutation comes from SHA-256, so it does not depend on any library's version.
    """
    unique = set(names)
    if not 2 <= fold_count <= len(unique):
        raise ValueError(f"fold_count={fold_count} must be from 2 to {len(unique)} (unique names).")
    shuffled = sorted(unique, key=lambda name: hashlib.sha256(f"{seed}:{name}".encode()).digest())
    fold_by_name = {name: index % fold_count for index, name in enumerate(shuffled)}
    return torch.tensor([fold_by_name[name] for name in names])


def get_fold_masks(folds: Tensor) -> list[Tensor]:
    """Return one (n_rows,) bool mask per distinct value of the (n_rows,) `folds`."""
    return [folds == fold for fold in folds.unique()]
