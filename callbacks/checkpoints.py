"""Atomic checkpoints, and those from which an interrupted gradient fit resumes."""

import time
from math import inf
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from datamodules.io.files import open_atomic_stream

# A save that takes longer is followed by this many times as much training before the next one.
_MAX_UNTHROTTLED_SAVE_S, _TRAINING_TO_SAVE_RATIO = 0.5, 20


class ProgressSaver(Callback):
    """Saves an unfinished fit after each epoch and each stage.

    Epochs are skipped if slow saves would otherwise take over 5% of the time.

    Args:
        path: The checkpoint file, which each save replaces; None saves nothing.
    """

    def __init__(self, path: Path | None) -> None:
        self.path, self._next_save_s = path, -inf

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Save, except in a stage's last epoch: Lightning would skip a stage that resumes there."""
        if self.path is None or pl_module.is_last_epoch:
            return
        start_s = time.monotonic()
        if trainer.strategy.broadcast(start_s >= self._next_save_s):
            save_checkpoint(trainer, self.path, weights_only=False)
            if (save_s := time.monotonic() - start_s) > _MAX_UNTHROTTLED_SAVE_S:
                self._next_save_s = start_s + (1 + _TRAINING_TO_SAVE_RATIO) * save_s

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Save between two stages, without the finished stage's optimizer."""
        if self.path is not None and trainer.global_step and not pl_module.is_fitted:
            save_checkpoint(trainer, self.path, weights_only=True)


def save_checkpoint(trainer: Trainer, path: Path, weights_only: bool) -> None:
    """Write Lightning's checkpoint atomically. Every rank must call it."""
    strategy = trainer.strategy
    # The user's plugin still writes the user's own checkpoints.
    user_io, strategy.checkpoint_io = strategy.checkpoint_io, _StreamingCheckpointIO()
    try:
        trainer.save_checkpoint(path, weights_only=weights_only)
    finally:
        strategy.checkpoint_io = user_io


class _StreamingCheckpointIO(TorchCheckpointIO):
    """Avoids Lightning's two copies of a checkpoint, in memory and in the temporary directory."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open_atomic_stream(Path(path)) as stream:
            torch.save(checkpoint, stream)
