"""Rotation of a unit's time windows onto its principal time courses."""

import torch
from torch import Tensor


def compute_time_course_rotation(responses: Tensor, window_count: int) -> Tensor:
    """Compute each unit's principal time courses, as a rotation of its columns.

    A unit's tuning is mostly the same in all windows, up to a gain. The rotation concentrates that
    signal in one or two columns, and each column then gets its own ridge penalty.

    Args:
        responses: (n_rows, n_units, n_columns) training rows, NaN where missing.
        window_count: Number of leading columns to rotate.

    Returns:
        (n_units, n_columns, n_columns) orthonormal matrices; the identity for a unit whose windows
        are missing in different rows.
    """
    windows = responses[..., :window_count].double()
    centered = (windows - windows.nanmean(0)).nan_to_num_().transpose(0, 1)
    time_courses = torch.linalg.eigh(centered.mT @ centered).eigenvectors
    is_missing = windows.isnan()
    is_rotated = (is_missing == is_missing[..., :1]).all(2).all(0)
    rotation = windows.new_ones(responses.shape[1:]).diag_embed()
    rotation[is_rotated, :window_count, :window_count] = time_courses[is_rotated]
    return rotation


def rotate_unit_columns(values: Tensor, rotation: Tensor) -> Tensor:
    """Rotate (..., n_units * n_columns) values unit by unit, preserving the positions of NaN."""
    by_unit = torch.unflatten(values, -1, rotation.shape[:2])
    rotated = torch.einsum("...uc,ucd->...ud", by_unit.nan_to_num(), rotation.to(values))
    return rotated.masked_fill(by_unit.isnan(), torch.nan).flatten(-2)
