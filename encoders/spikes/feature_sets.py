"""The feature sets of Zhang et al. 2024: one layer, reduced by truncated SVD."""

from typing import Literal

from torch import Tensor

from datamodules.spikes.settings import PRECEDING_WINDOW_COUNT

FeatureSet = Literal["CNN", "T-avg", "Ts", "T1", "T2", "T3", "T4"]
# Per set, the time steps that are reduced separately and concatenated; None is their mean.
TIME_STEPS: dict[FeatureSet, tuple[int | None, ...]] = {
    "CNN": (None,),
    "T-avg": (None,),
    "Ts": (0, 1, 2, 3),
    "T1": (0,),
    "T2": (1,),
    "T3": (2,),
    "T4": (3,),
}
SINGLE_STEP_SETS = ("T1", "T2", "T3", "T4")
TIME_AVERAGED_SETS = ("T-avg", "CNN")
PRECEDING_SUFFIX = " + PreFR"


def has_time_steps(shape: tuple[int, ...]) -> bool:
    """Return whether `shape`, of one image's unpooled features, has a time axis."""
    return len(shape) == 4


def select_time_step(features: Tensor, shape: tuple[int, ...], step: int | None) -> Tensor:
    """Select one time step, or the mean if `step` is None, from (n, prod(shape)) features."""
    if not has_time_steps(shape):
        return features
    steps = features.view(len(features), shape[0], features.shape[1] // shape[0])
    return steps.mean(1) if step is None else steps[:, step]


def count_components(name: FeatureSet, dimensions: int, preceding: bool) -> int:
    """Return the SVD components per time step that give the set `dimensions` regressors."""
    return (dimensions - PRECEDING_WINDOW_COUNT * preceding) // len(TIME_STEPS[name])


def format_name(name: FeatureSet, preceding: bool) -> str:
    """Return the paper's name of a feature set."""
    return name + PRECEDING_SUFFIX * preceding
