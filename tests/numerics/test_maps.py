import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter, gaussian_filter1d

from numerics.diffeomorph import warp_disc
from numerics.maps import (
    PatchGrid,
    build_gaussian_matrix,
    compute_fixation_density,
    compute_patch_starts,
    create_disc_mask,
    render_disc_ratings,
)

SCIPY_MODES = {"reflect": "reflect", "replicate": "nearest", "zero": "constant"}


@given(st.integers(1, 40), st.integers(1, 15), st.sampled_from(list(SCIPY_MODES)))
def test_gaussian_matrix_matches_scipy(length, sigma, padding):
    values = np.random.default_rng(length).random(length)
    matrix = build_gaussian_matrix(torch.arange(length), length, sigma, padding).numpy()
    expected = gaussian_filter1d(values, sigma, mode=SCIPY_MODES[padding])
    np.testing.assert_allclose(matrix @ values, expected, rtol=1e-4)


def test_patch_grids_match_the_published_grids():
    assert len(PatchGrid((768, 1024), 96, 0.35)) == 16 * 12
    assert len(PatchGrid((1080, 1920), 128, 0.73)) == 54 * 30
    assert compute_patch_starts(1024, 128, 0.73).tolist() == list(range(0, 897, 32))
    assert compute_patch_starts(768, 128, 0.73).tolist() == list(range(0, 641, 32))


@given(st.integers(1, 30), st.integers(0, 60), st.integers(0, 60), st.floats(0, 0.95))
def test_pooling_and_rendering_match_loops_over_patches(patch_px, max_top, max_left, overlap):
    grid = PatchGrid((patch_px + max_top, patch_px + max_left), patch_px, overlap)
    pixels = torch.rand(grid.size, generator=torch.Generator().manual_seed(0))
    means = grid.pool_cells(pixels[None])[:, 0]
    total, count = np.zeros((2, *grid.size))
    assert len(grid.corners.unique(dim=0)) == len(grid)
    for (top, left), mean in zip(grid.corners.tolist(), means.tolist(), strict=True):
        patch = np.s_[top : top + patch_px, left : left + patch_px]
        assert mean == pytest.approx(pixels.numpy()[patch].mean(), abs=1e-5)
        total[patch] += mean
        count[patch] += 1
    assert count.min() >= 1
    expected = gaussian_filter(total / count, 3)
    np.testing.assert_allclose(grid.render_map(means, 3), expected, atol=1e-5)


def test_pooling_tokens_matches_pooling_the_upsampled_pixels():
    tokens = torch.rand(2, 3, 5, generator=torch.Generator().manual_seed(0))
    pixels = tokens.repeat_interleave(14, 1).repeat_interleave(14, 2)
    grid = PatchGrid((42, 70), 16, 0.3)
    blurred = torch.tensor(gaussian_filter(pixels, (0, 5, 5)))
    torch.testing.assert_close(grid.pool_cells(tokens, 5), grid.pool_cells((pixels + blurred) / 2))


def test_scales_have_equal_weight_for_any_disc_count():
    discs = torch.tensor([[10, 10, 9, 1], [12, 10, 9, 2], [10, 10, 21, 6.0]])
    values = render_disc_ratings((30, 40), discs, torch.tensor([0, 0, 1]), 0)
    assert [values[10, x].item() for x in (6, 11, 16, 19)] == [3.5, 3.75, 4, 6]
    assert values[10, 21].isnan()


def test_fixation_density_counts_duplicates_and_does_not_wrap_around():
    points = torch.tensor([[0, 0], [0, 0], [20, 3]])
    counts = np.zeros((64, 64))
    np.add.at(counts, tuple(points.T.numpy()), 1)
    expected = gaussian_filter(counts, 4, mode="constant")
    density = compute_fixation_density((64, 64), points, 4)
    np.testing.assert_allclose(density, expected / expected.sum(), atol=1e-7)
    assert density[:, -20:].max() == density[-20:].max() == 0


@pytest.mark.parametrize(("x", "y"), [(50, 40), (3.5, 70)])
def test_warp_changes_only_the_disc_and_is_determined_by_the_seed(x, y):
    rows, columns = np.indices((80, 100))
    pixels = torch.tensor(np.dstack([3 * rows, 2 * columns, rows + columns])).byte()
    warped = warp_disc(pixels, x, y, 30, 20, seed=1)
    is_changed = (warped != pixels).any(2)
    assert not is_changed[~create_disc_mask((80, 100), x, y, 32)].any()
    assert is_changed[create_disc_mask((80, 100), x, y, 24)].float().mean() > 0.8
    assert warped.equal(warp_disc(pixels, x, y, 30, 20, seed=1))
    assert not warped.equal(warp_disc(pixels, x, y, 30, 20, seed=2))
