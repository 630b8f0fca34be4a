"""Split conformal prediction intervals from held-out residuals."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import torch
from torch import Tensor

COVERAGE = 0.9


def compute_conformal_half_width(residuals: Tensor) -> Tensor:
    """Return (n_targets,) half-widths from (n_rows, n_targets) residuals, ignoring NaN.

    A new row's absolute error is within the half-width with probability at least `COVERAGE`. The
    half-width is NaN for a target with too few rows for that guarantee.
    """
    max_index = int(_count_larger_errors(torch.tensor(len(residuals), device="cpu")))
    if max_index < 0:
        return residuals.new_full(residuals.shape[1:], torch.nan)
    indices = _count_larger_errors((~residuals.isnan()).sum(0))
    # Selecting the largest tenth of the errors is several times faster than sorting them.
    largest = residuals.abs().nan_to_num_(-1, torch.inf).topk(max_index + 1, 0).values
    return largest.gather(0, indices.clamp(min=0)[None])[0].where(indices >= 0, torch.nan)


def _count_larger_errors(row_counts: Tensor) -> Tensor:
    """Return the half-width's index among descending errors; negative for too few rows."""
    return row_counts - (COVERAGE * (row_counts.double() + 1) - 1e-9).ceil().long()


def count_covered(residuals: Tensor, half_width: Tensor) -> tuple[Tensor, Tensor]:
    """Count per column the residuals within their half-width, and the pairs without NaN."""
    # In-place comparisons yield floats, which are summed much faster than bools.
    covered_counts = residuals.abs().le_(half_width).sum(0)
    return covered_counts, covered_counts + residuals.abs().gt_(half_width).sum(0)


@dataclass(frozen=True)
class Intervals:
    """Interval half-widths for the mean of any number of trials, as (n_targets,) float64 tensors.

    The expected squared error is the model's error plus the noise variance over the trial count.
    The field names are keys in checkpoints.

    Attributes:
        half_width: In the responses' units, for a mean with this `noise_share`.
        noise_share: Mean of `1 / trial_count` over the calibration rows.
        noise_fraction: The fraction of `half_width**2` that is due to noise; NaN if unknown.
    """

    half_width: Tensor
    noise_share: Tensor
    noise_fraction: Tensor

    @property
    def has_unknown_noise(self) -> bool:
        """Whether any target was calibrated on rows without repeats."""
        is_calibrated = (self.half_width > 0) & self.noise_share.isfinite()
        return bool((is_calibrated & self.noise_fraction.isnan()).any())

    def select_targets(self, targets: Tensor | slice) -> "Intervals":
        """Return the intervals of `targets`."""
        return Intervals(*(values[targets] for values in vars(self).values()))

    def get_half_width(self, inverse_repeats: Tensor | float) -> Tensor:
        """Return (..., n_targets) half-widths for means of `1 / inverse_repeats` trials.

        If the noise is unknown, they are NaN unless the trial count equals the calibration's.
        """
        ratio = inverse_repeats / self.noise_share
        change = (self.noise_fraction * (ratio - 1)).masked_fill((ratio - 1).abs() < 1e-9, 0)
        return self.half_width * (1 + change).sqrt()

    def fill_unknown_noise(self, noise_variance: Tensor) -> "Intervals":
        """Estimate unknown noise fractions from other data's (n_targets,) trial variance."""
        quantile = NormalDist().inv_cdf((1 + COVERAGE) / 2)
        fraction = quantile**2 * noise_variance * self.noise_share / self.half_width.square()
        fraction = self.noise_fraction.where(self.noise_fraction.isfinite(), fraction.clamp(max=1))
        return replace(self, noise_fraction=fraction)


def calibrate_intervals(
    residuals: Tensor, inverse_repeats: Tensor, noise_variance: Tensor
) -> Intervals:
    """Calibrate intervals on residuals normalized by their expected SD.

    Args:
        residuals: (n_rows, n_targets), NaN where missing.
        inverse_repeats: (n_rows, n_targets) `1 / trial_count` of each mean.
        noise_variance: (n_targets,) variance of one trial, or NaN.
    """
    residuals = residuals.double()
    is_measured = residuals.abs().ge_(0)
    row_counts = is_measured.sum(0)
    mean_inverse = is_measured.mul_(inverse_repeats).sum(0) / row_counts
    mean_square = residuals.square().nansum(0) / row_counts
    fraction = (noise_variance * mean_inverse / mean_square).clamp(max=1)
    scale = (inverse_repeats / mean_inverse).sub_(1).mul_(fraction.nan_to_num(0)).add_(1).sqrt_()
    return Intervals(compute_conformal_half_width(residuals / scale), mean_inverse, fraction)


def create_fixed_intervals(half_width: Tensor) -> Intervals:
    """Create intervals whose trial count and noise are unknown."""
    unknown = torch.full_like(half_width, torch.nan, dtype=torch.float64)
    return Intervals(half_width.double(), unknown, unknown)
