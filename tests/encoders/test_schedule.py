"""The learning-rate schedule of a phase, against its formula."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from encoders import Phase


@given(st.integers(1, 40), st.floats(0, 0.9), st.floats(0, 1))
def test_the_rate_rises_linearly_and_then_follows_a_cosine(step_count, warmup, final_lr):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.3)
    phase = Phase(1, 2, 0.3, warmup=warmup, final_lr=final_lr)
    scheduler, actual = phase.create_scheduler(optimizer, step_count), []
    for _ in range(step_count):
        actual.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    warmup_steps = round(warmup * step_count)
    angles = np.linspace(0, np.pi, step_count - warmup_steps, endpoint=False)
    decay = final_lr + (1 - final_lr) * (1 + np.cos(angles)) / 2
    expected = np.concatenate([np.linspace(0, 1, warmup_steps + 1)[1:], decay])
    np.testing.assert_allclose(actual, 0.3 * expected, atol=1e-12)
