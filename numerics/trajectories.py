"""The prediction error percentage of Zhang et al. 2024."""

import torch
from torch import Tensor


def compute_reference_area(measured: Tensor, category_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return each unit's mean area under the trajectory in its preferred category, and its index.

    Args:
        measured: (n_images, n_units, n_windows), NaN where missing.
        category_indices: (n_images,) 0-based, or -1 for an image without a category.

    Returns:
        Two (n_units,) tensors. With fewer than two categories, the mean over all images and -1.
    """
    areas = measured.double().sum(2)
    categories = category_indices[category_indices >= 0].unique()
    if len(categories) < 2:
        return areas.nanmean(0), torch.full((areas.shape[1],), -1)
    means = torch.stack([areas[category_indices == index].nanmean(0) for index in categories])
    max_area, argmax = means.nan_to_num(-torch.inf, neginf=-torch.inf).max(0)
    return max_area, categories[argmax]


def compute_error_percent(predicted: Tensor, measured: Tensor, reference_area: Tensor) -> Tensor:
    """Return the (n_units,) mean area between trajectories, as a percentage of `reference_area`.

    The result is NaN where `reference_area <= 0`, as for a unit without spikes.
    """
    error = (predicted - measured).abs().sum(2).double().nanmean(0)
    return 100 * error / reference_area.where(reference_area > 0, torch.nan)
