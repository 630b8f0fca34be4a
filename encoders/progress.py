"""Progress bars for work outside Lightning's loops."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Trainer
from tqdm.auto import tqdm


def create_progress_bar(
    trainer: Trainer, description: str, items: Iterable[Any] | None = None, total: int | None = None
) -> "tqdm[Any]":
    """Return a bar that shows on rank 0's terminal or notebook, if the Trainer has a bar too."""
    is_hidden = not trainer.is_global_zero or trainer.progress_bar_callback is None
    # With disable=None, tqdm writes nothing to a file or a pipe.
    return tqdm(items, description, total, leave=False, disable=is_hidden or None)
