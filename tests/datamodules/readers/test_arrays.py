"""Reading trials from arrays and .npy files."""

import numpy as np
import pytest
import torch

from datamodules import InputError
from datamodules.readers.arrays import StoredTrials


@pytest.mark.parametrize("trials", [[], [4], [2, 3, 4], [0, 2, 5], [3, 2], [1, 1, 3]])
@pytest.mark.parametrize("columns", [None, [0, 1, 2, 3], [0, 1], [3, 0, 1, 2]])
def test_any_selection_equals_numpy_indexing(tmp_path, trials, columns):
    values = np.arange(24, dtype=">f4").reshape(6, 4)
    np.save(path := tmp_path / "left.npy", np.asfortranarray(values[:, :3]))
    expected = values[trials][:, columns or slice(None)]
    for sources in [(values,), (path, values[:, 3:])]:
        stored = StoredTrials(sources, columns=columns and np.array(columns))
        np.testing.assert_array_equal(stored(torch.tensor(trials, dtype=torch.long)), expected)


def test_consecutive_trials_are_checked_but_not_copied():
    values = np.zeros((6, 4), np.float32)
    stored = StoredTrials((values,), np.arange(1, 7), np.arange(4))
    assert np.shares_memory(stored(torch.arange(3)).numpy(), values)
    with pytest.raises(IndexError):
        stored(torch.arange(6))
    values[2, 3] = -np.inf
    with pytest.raises(InputError, match=r"infinite value at \[2, 3\]"):
        stored(torch.arange(3))
