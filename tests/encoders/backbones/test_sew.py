"""SEW-ResNets against SpikingJelly's stock model, and their checkpoints."""

import argparse
import re

import pytest
import timm
import torch
from spikingjelly.activation_based import functional, neuron, surrogate
from spikingjelly.activation_based.model import sew_resnet
from torchvision import models

from datamodules import InputError
from encoders.backbones import Backbone, BackboneSpec
from encoders.backbones.networks import load_network
from encoders.backbones.resnet_layers import list_resnet_layers
from encoders.spikes.trajectory import get_layer_taps
from tests.helpers import DirectoryCreatingPickle

NAME = "spikingjelly:sew_resnet18"
PIXELS = torch.randint(256, (3, 66, 66, 3), generator=torch.Generator().manual_seed(0)).byte()


def load_backbone(weights, name=NAME, seed=0):
    spec = BackboneSpec(name, str(weights), size_px=66, seed=seed)
    spec.taps = get_layer_taps(spec)
    return Backbone(spec, load_network(spec), "bfloat16")


@pytest.fixture(scope="module")
def backbone():
    return load_backbone("untrained", seed=3)


@pytest.fixture(scope="module")
def state(backbone):
    return backbone.network.module.state_dict()


def convert_to_published_keys(state, container):
    def rename_key(key):
        key = re.sub(r"(layer.*)conv(\d)\.", rf"\1conv\2.{container}0.", key)
        key = re.sub(r"(layer.*)bn(\d)\.", rf"\1conv\2.{container}1.", key)
        return re.sub(r"downsample\.(\d)\.", rf"downsample.0.{container}\1.", key)

    return {rename_key(key): value for key, value in state.items()}


def save_checkpoint(path, state, **args):
    """Save a checkpoint with the entries of the authors' training script, after one SGD step."""
    parameter = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([parameter], lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=320)
    parameter.sum().backward()
    optimizer.step()
    scheduler.step()
    checkpoint = {
        "model": state,
        "optimizer": optimizer.state_dict(),
        "lr_scheduler": scheduler.state_dict(),
        "epoch": 319,
        "args": argparse.Namespace(**args),
        "max_test_acc1": 63.18,
        "test_acc5_at_max_test_acc1": 84.53,
    }
    torch.save(checkpoint, path)
    return path


@pytest.mark.parametrize(
    ("container", "args"),
    [
        (None, {"model": "sew_resnet18"}),
        ("module.", {"model": "spiking_resnet18", "connect_f": "add"}),  # The published logs
        ("", {"model": "sew_resnet18", "connect_f": "ADD"}),
    ],
)
def test_all_17_layers_spike_exactly_as_the_stock_model(state, tmp_path, container, args):
    saved = state if container is None else convert_to_published_keys(state, container)
    backbone = load_backbone(save_checkpoint(tmp_path / "sew.pth", saved, T=4, **args))
    stock = sew_resnet.sew_resnet18(
        cnf="ADD", spiking_neuron=neuron.IFNode, surrogate_function=surrogate.ATan()
    )
    functional.set_step_mode(stock.eval(), "m")
    stock.load_state_dict(state)
    expected = []
    for layer in list_resnet_layers(NAME):
        stock.get_submodule(layer).register_forward_hook(lambda *io: expected.append(io[2]))
    with torch.no_grad():
        stock(backbone.network.normalize_pixels(PIXELS).contiguous().repeat(4, 1, 1, 1, 1))
    actual = backbone(PIXELS)
    assert len(actual) == len(expected) == 17
    for spikes, stock_spikes in zip(actual, expected, strict=True):
        assert 0.02 < spikes.float().mean() < 2
        assert spikes.float().equal(stock_spikes.transpose(0, 1))


@pytest.mark.parametrize("class_count", [0, 10])
def test_the_class_count_does_not_change_the_spikes(backbone, state, tmp_path, class_count):
    trunk = {key: value for key, value in state.items() if not key.startswith("fc.")}
    head = {key: state[key][:class_count] for key in ("fc.weight", "fc.bias") if class_count}
    actual = load_backbone(save_checkpoint(tmp_path / "other.pth", trunk | head))(PIXELS)
    assert actual[-1].equal(backbone(PIXELS)[-1])


def test_torchvision_weights_load_with_another_class_count(tmp_path):
    expected = models.resnet18(num_classes=10).state_dict()
    torch.save(expected, tmp_path / "cnn.pth")
    network = load_network(BackboneSpec("torchvision:resnet18", str(tmp_path / "cnn.pth")))
    torch.testing.assert_close(network.module.state_dict(), expected)


def test_no_state_carries_over_between_batches(backbone):
    expected = backbone(PIXELS)
    backbone(255 - PIXELS[:1])
    torch.testing.assert_close(backbone(PIXELS), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_sew_resnet50_has_the_layer_shapes_of_resnet50():
    spiking = load_backbone("untrained", "spikingjelly:sew_resnet50")
    non_spiking = load_backbone("untrained", "resnet50")
    assert len(spiking.shapes) == 49
    assert spiking.shapes == [(4, *shape) for shape in non_spiking.shapes]


@pytest.mark.network
def test_the_weights_of_a_non_spiking_resnet_are_rejected(tmp_path):
    state = timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict()
    torch.save(state, tmp_path / "bare.pth")
    for path in (tmp_path / "bare.pth", save_checkpoint(tmp_path / "wrapped.pth", state, T=4)):
        with pytest.raises(InputError, match="does not spike"):
            load_backbone(path)


def test_weights_of_another_architecture_are_rejected(state, tmp_path):
    # The training arguments are checked before any tensor, so these files need none.
    cases = {
        "pretrained": "figshare.com",
        save_checkpoint(tmp_path / "steps.pth", {}, T=8): "T = 8",
        save_checkpoint(tmp_path / "and.pth", {}, connect_f="iand"): "connection iand",
        save_checkpoint(tmp_path / "none.pth", {}, connect_f=None): "connection None",
        save_checkpoint(tmp_path / "plain.pth", {}, model="spiking_resnet18"): "connection None",
        save_checkpoint(tmp_path / "partial.pth", dict(list(state.items())[1:])): "conv1.weight",
        save_checkpoint(
            tmp_path / "code.pth", {}, x=DirectoryCreatingPickle(tmp_path / "ran")
        ): "Cannot load",
    }
    for weights, message in cases.items():
        with pytest.raises(InputError, match=message):
            load_backbone(weights)
    assert not (tmp_path / "ran").exists()
