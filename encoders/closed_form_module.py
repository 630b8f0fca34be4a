"""The Lightning hooks of a fit without gradients."""

from abc import ABC

import torch
from torch import Tensor, nn

from datamodules.batches import ImageBatch, Sampling
from datamodules.images import release_pixels
from encoders.features import FeaturePipeline
from encoders.model import Model


class ClosedFormModule(Model, ABC):
    """Caches the features of all images in one epoch, and then solves in `_finalize_fit`."""

    def __init__(self, pipeline: FeaturePipeline) -> None:
        super().__init__(pipeline)
        # DDP rejects a module without parameters, and ModelCheckpoint waits for optimizer steps.
        self.placeholder = nn.Parameter(torch.zeros(()))

    @property
    def is_last_epoch(self) -> bool:
        """True, since one epoch completes the fit."""
        return True

    def setup(self, stage: str) -> None:
        """Request all images for a fit, and suspend its validation loop."""
        super().setup(stage)
        if stage == "fit":
            self.datamodule.training_sampling = Sampling()
            self._limit_val_batches = self.trainer.limit_val_batches
            self.trainer.limit_val_batches = 0

    def on_fit_end(self) -> None:
        """Restore the Trainer's validation loop."""
        self.trainer.limit_val_batches = self._limit_val_batches
        super().on_fit_end()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return an optimizer that only counts steps."""
        return torch.optim.SGD([self.placeholder], lr=0.0)

    def training_step(self, batch: ImageBatch, batch_idx: int) -> Tensor:
        """Compute and cache the batch's features. The loss of 0 suits every Trainer option."""
        with self.use_full_precision():
            self._cache_batch(batch)
        return self.placeholder * 0

    def on_train_epoch_end(self) -> None:
        """Solve, and stop the Trainer."""
        self._release_inputs()
        super().on_train_epoch_end()
        self.trainer.fit_loop.min_epochs = self.trainer.fit_loop.epoch_loop.min_steps = 0
        self.trainer.should_stop = True

    def _cache_batch(self, batch: ImageBatch) -> None:
        list(self.map_chunks(self.pipeline.cache_features, batch.stimuli))
        for stimulus in batch.stimuli:  # The features grow as the pixels shrink.
            if stimulus.store:
                stimulus.store.discard_pixels(stimulus.digest)

    def _release_inputs(self) -> None:
        """Free what the solve does not need."""
        release_pixels(self.datamodule.stimuli)
