"""Outlier-robust blending of fitted models, with weights from a small validation set."""

from dataclasses import dataclass

import torch
from torch import Tensor

from numerics.arrays import iterate_target_blocks
from numerics.pearson import compute_mean_and_sd
from numerics.stacking import compute_residual_gram, minimize_on_simplex

# Strengths, in rows of data, of two priors on a target's weights: the weights pooled over all
# targets, and weights inversely proportional to the models' errors.
_POOLED_PRIOR_ROWS = 1000.0
_INVERSE_ERROR_PRIOR_ROWS = 25.0
# Predictions are limited to this multiple of the largest measured deviation, per target and image.
_RANGE_FACTOR = 1.5
# A prediction above that limit is masked only if another model's deviates this many times less.
_AGREEMENT_FACTOR = 2.0
# The limit that a worse model imposes is multiplied by the ratio of the errors, up to this value.
_MAX_ERROR_RATIO = 10.0
# Replaces a weight of 0, so that such a model is used where all others are NaN.
_MIN_WEIGHT = 1e-12


@dataclass(frozen=True)
class ResponseRange:
    """The range of one subject's responses. Tensors are in the responses' units.

    Attributes:
        mean: (n_targets,).
        sd: (n_targets,), NaN for a constant or unmeasured target.
        max_deviation: (n_targets,) largest absolute difference from the mean; NaN where `sd` is.
        max_image_rms: Largest RMS over targets of one image's z-scores.
    """

    mean: Tensor
    sd: Tensor
    max_deviation: Tensor
    max_image_rms: float

    def mask_outliers(self, predicted: Tensor, errors: Tensor) -> Tensor:
        """Replace outlier predictions with NaN, for each image independently of its batch.

        Args:
            predicted: (n_models, n_images, n_targets).
            errors: (n_models,) mean squared errors. Responses are heavy-tailed, so a poor model
                must not mask a good model's correct prediction of an extreme response.
        """
        predicted = predicted.where(predicted.isfinite(), torch.nan)
        deviation = (predicted - self.mean).abs()
        image_rms = (deviation / self.sd).square().nanmean(2, keepdim=True).sqrt()
        excess = torch.fmax(deviation / self.max_deviation, image_rms / self.max_image_rms)
        excess /= _RANGE_FACTOR
        limits = (_AGREEMENT_FACTOR * excess).clamp(min=1).masked_fill(predicted.isnan(), torch.inf)
        ratios = (errors / errors[:, None]).nan_to_num(1).clamp(1, _MAX_ERROR_RATIO).to(limits)
        model_limits = torch.stack([(limits * row[:, None, None]).amin(0) for row in ratios])
        return predicted.masked_fill(excess > model_limits, torch.nan)


def compute_response_range(responses: Tensor, rows: Tensor) -> ResponseRange:
    """Compute the range of the (n,) `rows` of (n_images, n_targets) responses, ignoring NaN."""
    mean, sd, max_deviation = responses.new_full((3, responses.shape[1]), torch.nan)
    square_sums, counts = torch.zeros(2, len(rows), dtype=torch.float64)
    for block in iterate_target_blocks(len(rows), responses.shape[1]) if len(rows) else ():
        values = responses[rows, block]
        mean[block], block_sd = compute_mean_and_sd(values)
        sd[block] = block_sd.where(block_sd > 0, torch.nan)
        z_scores = (values - mean[block]) / sd[block]
        max_deviation[block] = z_scores.abs().nan_to_num(0).amax(0) * sd[block]
        square_sums += z_scores.square().nansum(1)
        counts += z_scores.isfinite().sum(1)
    image_rms = (square_sums / counts.clamp(min=1)).sqrt()
    return ResponseRange(mean, sd, max_deviation, max(image_rms.tolist(), default=0.0))


def fit_blend_weights(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Fit least-squares convex weights per target, shrunk toward those pooled over all targets.

    Args:
        residuals: (n_models, n_rows, n_targets) out-of-sample residuals in SDs of the responses.
            NaN for all models marks a missing response; for some models, a masked prediction.

    Returns:
        (n_models, n_targets) float64 weights, and (n_models,) mean squared errors over all targets.
    """
    model_count, _, target_count = residuals.shape
    is_invalid = ~residuals.isfinite()
    row_counts = (~is_invalid).any(0).sum(0)
    if not row_counts.any():
        errors = torch.ones(model_count, dtype=torch.float64)
        return errors[:, None].repeat(1, target_count) / model_count, errors
    residuals = residuals.masked_fill(is_invalid, 0)
    # A masked prediction counts as twice the largest residual of the other models.
    largest = residuals.gather(0, residuals.abs().max(0, keepdim=True).indices)
    gram = compute_residual_gram(torch.where(is_invalid, 2 * largest, residuals).unbind())
    pooled = gram.sum(0) / row_counts.sum()
    gram += _POOLED_PRIOR_ROWS * pooled
    # Each model's penalty is proportional to its error: a common penalty would favor a poor model.
    gram.diagonal(dim1=1, dim2=2).add_(_INVERSE_ERROR_PRIOR_ROWS * pooled.diagonal() + 1e-30)
    return minimize_on_simplex(gram).T, pooled.diagonal().clone()


def blend_predictions(predicted: Tensor, weights: Tensor) -> Tensor:
    """Average finite (n_models, n_images, n_targets) values with (n_models, n_targets) weights."""
    is_finite = predicted.isfinite()
    weights = weights[:, None].clamp(min=_MIN_WEIGHT) * is_finite
    return ((predicted.where(is_finite, 0) * weights).sum(0) / weights.sum(0)).to(predicted.dtype)
