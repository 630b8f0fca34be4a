"""The fine-tuned encoder of Nguyen et al. (2023), third in Algonauts 2023."""

from collections.abc import Sequence
from math import prod

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from encoders.backbones import BackboneSpec, Precision
from encoders.trained.heads import (
    ColumnSelector,
    Head,
    LinearHead,
    factorize_targets,
    get_label_column,
)
from encoders.trained.losses import compute_correlation_loss, compute_masked_mean
from encoders.trained.phases import Phase
from encoders.trained.training import TrainedEncoder


class FinetuneEncoder(TrainedEncoder):
    """A backbone trained on all subjects with a subject embedding, then on each separately.

    Args:
        backbone: The trunk, with a tap on its pooled features.
        phases: The training schedule: a shared phase, then a `per_subject` one.
        embedding: Size of the subject embedding.
        precision: Precision of the backbone while it is frozen.
    """

    def __init__(
        self,
        backbone: BackboneSpec,
        phases: list[Phase],
        embedding: int = 512,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(backbone, phases, precision)
        self.embedding = embedding

    def make_head(self, targets: pd.DataFrame, shared: bool) -> Head:
        """Build the head of the shared phase, or of the per-subject phase."""
        width = sum(prod(shape) for shape in self.backbone.shapes)
        return SharedHead(width, targets, self.embedding) if shared else SubjectHead(width, targets)

    def on_fit_start(self) -> None:
        """Move the noise ceilings of the stage's targets to the device."""
        super().on_fit_start()
        ceilings = torch.cat([subject.get_published_ceiling() for subject in self.subjects])
        # In percent, as in the authors' code.
        percent = (100 * ceilings).nan_to_num(100).where(ceilings != 0, 1)
        self._ceiling_percent = percent.float().to(self.device)

    def compute_loss(self, predicted: Tensor, measured: Tensor) -> Tensor:
        """Sum SmoothL1, PC loss over each image's targets, MNNPC over each target's images."""
        smooth = smooth_l1_loss(predicted, measured.nan_to_num(), reduction="none")
        per_target, has_images = compute_correlation_loss(predicted, measured, dim=0)
        sizes = [len(subject.targets) for subject in self.subjects]
        subjects = zip(predicted.split(sizes, 1), measured.split(sizes, 1), strict=True)
        per_image = [compute_correlation_loss(*pair, dim=1) for pair in subjects]
        return (
            compute_masked_mean(smooth, measured)
            + compute_masked_mean(*map(torch.cat, zip(*per_image, strict=True)))
            + compute_masked_mean(per_target.square() / self._ceiling_percent, has_images)
        )


class SharedHead(LinearHead):
    """A linear layer and a batch norm, applied to the features and a subject embedding.

    Both layers work column by column, so this is the authors' pair of heads, one per hemisphere.
    """

    def __init__(self, width: int, targets: pd.DataFrame, embedding: int) -> None:
        super().__init__()
        names, self._columns = factorize_targets(targets)
        self.selectors = nn.ModuleList(map(ColumnSelector, self._columns))
        self.subjects = nn.Parameter(0.02 * torch.randn(len(self._columns), 1, embedding))
        self.linear = nn.Linear(width + embedding, len(names))
        self.norm = nn.BatchNorm1d(len(names))

    def forward(self, taps: Sequence[Tensor]) -> Tensor:
        """Return the subjects' targets, concatenated along the columns."""
        features = self.embed_taps(taps).expand(len(self.subjects), -1, -1)
        joined = torch.cat([features, self.subjects.expand(-1, features.shape[1], -1)], 2)
        scores = self.norm(self.linear(joined).flatten(0, 1)).unflatten(0, features.shape[:2])
        return torch.cat([select(x) for select, x in zip(self.selectors, scores, strict=True)], 1)

    def set_linear_weights(self, weights: Tensor, intercept: Tensor, embedded: Tensor) -> None:
        """Load the subjects' mean solution, and set the batch norm to the identity for it."""
        columns = torch.cat(self._columns).to(weights.device)
        mean = weights.new_zeros(self.linear.out_features, len(weights) + 1)
        mean.index_add_(0, columns, torch.cat([weights, intercept[None]]).T)
        mean /= columns.bincount()[:, None]
        self.linear.weight.zero_()[:, : len(weights)] = mean[:, :-1]
        self.linear.bias.copy_(mean[:, -1])
        variance, offset = torch.var_mean(embedded @ mean[:, :-1].T + mean[:, -1], 0)
        state = {"running_mean": offset, "running_var": variance, "bias": offset}
        state["weight"] = (variance + self.norm.eps).sqrt()
        self.norm.load_state_dict(state, strict=False)


class SubjectHead(LinearHead):
    """Linear heads for the whole cortex and for each ROI, averaged where they overlap."""

    _targets: Tensor  # Per output of `linear`, the index of its target
    _weights: Tensor  # Per target, 1 / its number of heads

    def __init__(self, width: int, targets: pd.DataFrame) -> None:
        super().__init__()
        rois = get_label_column(targets, "roi").str.split(";")
        head_counts = torch.tensor([1 + len(set(filter(None, names))) for names in rois])
        self.register_buffer("_targets", torch.repeat_interleave(head_counts), persistent=False)
        self.register_buffer("_weights", 1 / head_counts, persistent=False)
        self.linear = nn.Linear(width, len(self._targets))

    def forward(self, taps: Sequence[Tensor]) -> Tensor:
        """Return (n, n_targets) z-scores."""
        scores: Tensor = self.linear(self.embed_taps(taps))
        sums = scores.new_zeros(len(scores), len(self._weights)).index_add(1, self._targets, scores)
        return sums * self._weights

    def set_linear_weights(self, weights: Tensor, intercept: Tensor, embedded: Tensor) -> None:
        """Load each target's solution into all of its heads."""
        self.linear.weight.copy_(weights.T[self._targets])
        self.linear.bias.copy_(intercept[self._targets])
