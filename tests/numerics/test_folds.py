import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from numerics.folds import assign_folds


@given(st.sets(st.text(max_size=6), min_size=5, max_size=40), st.integers(2, 5), st.randoms())
def test_folds_are_balanced_and_depend_only_on_names(names, fold_count, random):
    names = sorted(names)
    folds = dict(zip(names, assign_folds(names, fold_count, 0).tolist(), strict=True))
    repeated = random.sample(names * 2, 2 * len(names))
    assert assign_folds(repeated, fold_count, 0).tolist() == [folds[name] for name in repeated]
    assert np.ptp(np.bincount(list(folds.values()), minlength=fold_count)) <= 1


def test_folds_are_stable_across_releases_and_depend_on_the_seed():
    names = [f"img{index}.png" for index in range(8)]
    released_folds = [3, 3, 0, 1, 2, 0, 1, 2]
    assert assign_folds(names, 4, 0).tolist() == released_folds
    assert assign_folds(names, 4, 1).tolist() != released_folds
