"""Progress: a bar in a terminal or a notebook, and occasional lines in a log file."""

import sys
import time
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from encoders.trained.training import TrainedEncoder

_LOG_INTERVAL_S = 60


class ImageProgressBar(TQDMProgressBar):
    """Lightning's bar, named after the stage. Redirected output gets one line per minute."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """Choose between the bar and lines."""
        super().setup(trainer, pl_module, stage)
        is_interactive = sys.stdout.isatty() or "ipykernel" in sys.modules
        self._prints_lines = self.is_enabled and not is_interactive
        self._last_line_time = time.monotonic()
        if not is_interactive:
            self.disable()

    def on_train_epoch_start(self, trainer: Trainer, *args: Any) -> None:
        """Name the bar."""
        super().on_train_epoch_start(trainer, *args)
        self.train_progress_bar.set_description(self._describe_epoch())

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Report a training batch."""
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        self._print_line(self._describe_epoch(), batch_idx, self.total_train_batches)

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        """Report a test batch."""
        super().on_test_batch_end(*args, **kwargs)
        self._print_line("Testing", args[4], self.total_test_batches_current_dataloader)

    def on_predict_batch_end(self, *args: Any, **kwargs: Any) -> None:
        """Report a predicted batch."""
        super().on_predict_batch_end(*args, **kwargs)
        self._print_line("Predicting", args[4], self.total_predict_batches_current_dataloader)

    def get_metrics(self, trainer: Trainer, pl_module: Any) -> dict[str, Any]:
        """Return the metrics beside the bar, without the logger's version."""
        metrics = super().get_metrics(trainer, pl_module)
        return {name: value for name, value in metrics.items() if name != "v_num"}

    def _describe_epoch(self) -> str:
        model = self.trainer.lightning_module
        if not isinstance(model, TrainedEncoder):
            return "Features"
        return f"Stage {model.stage_index + 1}/{len(model.stages)}, epoch {model.current_epoch + 1}"

    def _print_line(self, description: str, batch_index: int, batch_count: float) -> None:
        if self._prints_lines and time.monotonic() - self._last_line_time >= _LOG_INTERVAL_S:
            self._last_line_time = time.monotonic()
            metrics = self.trainer.progress_bar_metrics.items()
            values = "".join(f", {name} {value:.3f}" for name, value in metrics)
            print(f"{description}: batch {batch_index + 1}/{batch_count}{values}", flush=True)
