"""Detection of missing-value codes such as -999."""

import numpy as np

from datamodules.io.missing_codes import find_missing_code


def test_code_is_found_among_binned_counts():
    counts = np.random.default_rng(0).poisson(0.02, (50, 4, 10)).astype(np.int16)
    counts[3, 0, 0] = 40
    assert find_missing_code(lambda: np.split(counts, 5)) is None
    counts[31, 2, 7] = -32768
    assert find_missing_code(lambda: np.split(counts, 5))[:2] == (31, 2)


def test_measurements_that_equal_a_code_are_accepted():
    rng = np.random.default_rng(0)
    betas = (60 * rng.standard_t(3, (200, 20_000))).round()
    assert (abs(betas).max(0) == 999).any()
    assert find_missing_code(lambda: [betas]) is None
    assert find_missing_code(lambda: [rng.standard_cauchy((1500, 100))]) is None
