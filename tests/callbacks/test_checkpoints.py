"""How often an unfinished fit is saved."""

from types import SimpleNamespace

import pytest

from callbacks import ProgressSaver, checkpoints


@pytest.mark.parametrize(
    ("epoch_s", "save_s", "expected"),
    [(0.01, 0.1, range(9)), (60, 2, range(9)), (10, 2, [0, 4, 8])],
)
def test_slow_saves_take_at_most_a_twentieth_of_the_time(epoch_s, save_s, expected, monkeypatch):
    saved_epochs, trainer = [], SimpleNamespace(strategy=SimpleNamespace(broadcast=bool))
    clock = SimpleNamespace(monotonic=lambda: epoch * epoch_s + len(saved_epochs) * save_s)
    monkeypatch.setattr(checkpoints, "time", clock)
    monkeypatch.setattr(checkpoints, "save_checkpoint", lambda *_, **__: saved_epochs.append(epoch))
    saver = ProgressSaver("progress.ckpt")
    for epoch in range(9):  # noqa: B007
        saver.on_train_epoch_end(trainer, SimpleNamespace(is_last_epoch=False))
    assert saved_epochs == list(expected)
