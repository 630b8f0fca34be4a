"""Skipping the random initialization never changes a network."""

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from encoders.backbones.initialization import build_pretrained


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext"])
@pytest.mark.parametrize("is_complete", [True, False])
def test_the_network_equals_one_with_random_initialization(name, is_complete):
    saved = timm.create_model(name)
    state, nan_counts = saved.state_dict(), []
    if not is_complete:
        del state[saved.pretrained_cfg["first_conv"] + ".weight"]

    def build_model():
        model = timm.create_model(name)
        nan_counts.append(sum(int(weight.isnan().sum()) for weight in model.parameters()))
        model.load_state_dict(state, strict=False)
        return model

    torch.manual_seed(0)
    actual = build_pretrained(build_model)
    assert len(nan_counts) == (1 if is_complete else 2)
    assert nan_counts[0] > 0.9 * sum(weight.numel() for weight in saved.parameters())
    torch.manual_seed(0)
    assert_close(actual.state_dict(), build_model().state_dict(), rtol=0, atol=0)


def test_a_buffer_that_is_derived_from_initial_weights_has_no_nan():
    def build_model():
        model = nn.Linear(2, 2, bias=False)
        model.register_buffer("initial", model.weight.detach() * 2, persistent=False)
        model.load_state_dict({"weight": torch.eye(2)})
        return model

    assert build_pretrained(build_model).initial.isfinite().all()
