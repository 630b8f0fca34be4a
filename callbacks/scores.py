"""Logging held-out scores and their uncertainty."""

from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from encoders.evaluation import Evaluation
from encoders.summary import iter_group_means

_HISTOGRAM_BIN_COUNT = 50


class _ScoreLogger(Callback):
    """Logs mean scores under `heldout/` after a fit, or under `val/` or `test/`."""

    overall_keys: tuple[str, ...]
    group_keys: tuple[str, ...]

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Log the scores of a complete fit."""
        if pl_module.heldout is not None:
            self._log_scores(trainer, pl_module.heldout, f"{pl_module.log_prefix}heldout")

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Log the scores of `validate`."""
        if trainer.state.fn != "fit":
            self._log_scores(trainer, pl_module.heldout, "val")

    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Log the scores of `test`."""
        self._log_scores(trainer, pl_module.heldout, "test")

    def _log_scores(self, trainer: Trainer, evaluation: Evaluation, prefix: str) -> None:
        values = {key: evaluation.summary.get(key) for key in self.overall_keys}
        for group, name, means in iter_group_means(evaluation.summary):
            values |= {f"{key}/{group}/{name}": means.get(key) for key in self.group_keys}
        metrics = {f"{prefix}/{key}": value for key, value in values.items() if value is not None}
        for name in metrics.keys() & trainer.logged_metrics.keys():  # By the model itself
            del metrics[name]
        for logger in trainer.loggers if metrics else ():
            logger.log_metrics(metrics, trainer.global_step)


class VoxelCorrelation(_ScoreLogger):
    """Logs the mean held-out r by subject, hemisphere and ROI, and in wandb its histogram."""

    overall_keys = ("mean_r", "median_r", "mean_ceiling_r", "challenge_score")
    group_keys = ("mean_r",)

    def _log_scores(self, trainer: Trainer, evaluation: Evaluation, prefix: str) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                import wandb  # Slow to import, and most runs do not need it.

                r = evaluation.scores["r"].dropna()
                counts = np.histogram(r, _HISTOGRAM_BIN_COUNT, (-1, 1))
                logger.experiment.log({f"{prefix}/r": wandb.Histogram(np_histogram=counts)})
        super()._log_scores(trainer, evaluation, prefix)


class Uncertainty(_ScoreLogger):
    """Logs the intervals' coverage, and an ensemble's mean SD by subject, hemisphere and ROI."""

    overall_keys = ("mean_sd", "coverage_90")
    group_keys = ("mean_sd",)
