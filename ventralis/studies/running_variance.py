"""The variance of predictions across images and ensemble members, accumulated in fixed memory."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class RunningVariance:
    """Moments over images. `+` merges those of different batches or ranks."""

    image_count: int
    mean: Tensor  # (n_members, n_targets)
    sum_of_squares: Tensor  # (n_members, n_targets) sum of squared deviations from `mean`
    member_sd_sum: Tensor  # (n_targets,) sum of each image's SD across members

    @classmethod
    def from_values(cls, values: Tensor) -> Self:
        """Compute the moments of (n_members, n_images, n_targets) float64 values."""
        mean = values.mean(1)
        sum_of_squares = (values - mean[:, None]).square_().sum(1)
        member_sd = (values - values.mean(0)).square_().sum(0).div_(len(values) - 1).sqrt_()
        return cls(values.shape[1], mean, sum_of_squares, member_sd.sum(0))

    def __add__(self, other: Self) -> Self:
        count, delta = self.image_count + other.image_count, other.mean - self.mean
        weight = other.image_count / count
        between = delta.square() * (self.image_count * weight)
        sum_of_squares = self.sum_of_squares + other.sum_of_squares + between
        member_sd_sum = self.member_sd_sum + other.member_sd_sum
        return type(self)(count, self.mean + delta * weight, sum_of_squares, member_sd_sum)

    def compute_sds(self, prefix: str = "") -> dict[str, Tensor]:
        """Return (n_targets,) sample SDs: of all values, across images, and across members.

        The second is averaged over members. The third is averaged over images; NaN for one member.
        """
        between = self.image_count * (self.mean - self.mean.mean(0)).square()
        value_count = torch.tensor(self.image_count * len(self.mean))
        variances = self.sum_of_squares / (self.image_count - 1)
        return {
            f"{prefix}sd": ((self.sum_of_squares + between).sum(0) / (value_count - 1)).sqrt(),
            f"{prefix}sd_across_images": variances.sqrt().mean(0),
            f"{prefix}sd_across_folds": self.member_sd_sum / self.image_count,
        }
