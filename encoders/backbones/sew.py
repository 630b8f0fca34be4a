"""SpikingJelly's SEW-ResNets (Fang et al. 2021), stateless and with published weights.

A spiking network is chaotic: one spike that rounding flips changes a tenth of the last layer's. So
nothing here alters a convolution's arithmetic, and the spikes are those of the stock model.
"""

import argparse
import copy
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad
from torchvision import models

from datamodules.errors import InputError, format_truncated_list
from datamodules.extras import import_extra
from encoders.backbones.networks import IMAGENET_SIZE_PX, Network, hash_weights
from encoders.backbones.resnet_layers import RESNET_LAYOUTS, list_resnet_layers
from encoders.backbones.spec import PRETRAINED, UNTRAINED, BackboneSpec

STEP_COUNT = 4
_MODEL_NAMES = [f"sew_resnet{depth}" for depth in RESNET_LAYOUTS]
_NOISE_PX = 128
# In SDs. With non-spiking weights, ReLUs deviate from the stored batch-norm means by about 0.1,
# and spiking neurons by 0.5.
_MAX_MISMATCH = 0.2
_DOWNLOAD_HINT = (
    "Download a trained checkpoint, such as sew18_checkpoint_319.pth, from "
    "https://figshare.com/articles/software/Spike-Element-Wise-ResNet/14752998 and give its path "
    f"as the backbone's weights. For a control, set weights to '{UNTRAINED}'."
)
# The authors' names, with or without their container's `module.`, and SpikingJelly's.
_KEY_REPLACEMENTS = {
    r"^module\.": "",
    r"conv(\d)\.(module\.)?0\.": r"conv\1.",
    r"conv(\d)\.(module\.)?1\.": r"bn\1.",
    r"downsample\.0\.(module\.)?(\d)\.": r"downsample.\2.",
}


def load_sew_resnet(spec: BackboneSpec) -> Network:
    """Load `spikingjelly:MODEL`, whose layers have a time axis from `sn1` on."""
    functional, neuron, sew_resnet = (
        import_extra(f"spikingjelly.activation_based.{module_name}", "spiking")
        for module_name in ("functional", "neuron", "model.sew_resnet")
    )
    name = spec.name.partition(":")[2]
    if name not in _MODEL_NAMES:
        known_names = format_truncated_list(_MODEL_NAMES)
        raise InputError(f"Unknown backbone '{spec.name}'. SpikingJelly has {known_names}.")
    if spec.weights == PRETRAINED:
        # SpikingJelly's own `pretrained=True` would load torchvision's non-spiking weights.
        raise InputError(
            f"'{spec.name}' has no weights that download automatically. {_DOWNLOAD_HINT}"
        )
    model: Any = getattr(sew_resnet, name)(cnf="ADD", spiking_neuron=neuron.IFNode)
    functional.set_step_mode(model, "m")
    for layer, module in list(model.named_modules()):
        if isinstance(module, neuron.IFNode):
            model.set_submodule(layer, IntegrateAndFire())
    for stem in (model.conv1, model.bn1):
        stem.step_mode = "s"
    model.maxpool = SpikePool()
    if spec.weights == UNTRAINED:
        _calibrate_batch_norms(model)  # With their default statistics the deep layers never fire.
    else:
        state = _read_weights(spec.weights)
        # No default tap reads the classifier, so it takes the file's class count or is omitted.
        head = state.get("fc.weight")
        model.fc = nn.Identity() if head is None else nn.Linear(model.fc.in_features, len(head))
        model.load_state_dict(state)
        _check_spiking_weights(model, name, spec.weights)
    size_px, stages = spec.size_px or IMAGENET_SIZE_PX, list_resnet_layers(spec.name)
    return Network(model.eval(), hash_weights(model), size_px, stages=stages, is_spiking=True)


class IntegrateAndFire(nn.Module):
    """Non-leaky neurons with threshold 1 and reset to 0, which start each call at potential 0."""

    def forward(self, current: Tensor) -> Tensor:
        """Map a (steps, n, c, h, w) or constant (n, c, h, w) input to (steps, ...) spikes."""
        steps = current.detach().expand(STEP_COUNT, *current.shape[-4:])
        spikes, potential = torch.empty_like(steps), steps[0]
        for step, fired in enumerate(spikes):
            # Several times faster than a comparison, whose result would need converting.
            torch.clamp(potential, 0, 1, out=fired).floor_()
            if step + 1 < STEP_COUNT:
                potential = torch.addcmul(potential, potential, fired, value=-1)
                potential += steps[step + 1]
        return spikes


class SpikePool(nn.Module):
    """3 x 3 max pooling with stride 2, on bytes, which is several times faster."""

    def forward(self, spikes: Tensor) -> Tensor:
        """Halve the height and width of (..., height, width) binary spikes."""
        fired = pad(spikes.to(torch.uint8), (1, 1, 1, 1))
        rows = fired[..., :-2:2, :] | fired[..., 1:-1:2, :] | fired[..., 2::2, :]
        return (rows[..., :-2] | rows[..., 1:-1] | rows[..., 2:])[..., ::2].to(spikes.dtype)


@torch.no_grad()
def _calibrate_batch_norms(model: nn.Module) -> nn.Module:
    """Set a network's batch norms to the statistics that it has on noise with a 1/f spectrum."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    generator, side = torch.Generator().manual_seed(0), _NOISE_PX
    octaves = [
        torch.randn(4, 1 if side > 2**n > 4 else 3, 2**n, 2**n, generator=generator).double()
        for n in range(side.bit_length() - 1)
    ]
    noise = sum(interpolate(octave, (side, side), mode="bilinear") for octave in octaves)
    # In float64, so that every machine arrives at the same float32 statistics.
    model.double().train()(0.6 * noise)
    return model.float()


def _read_weights(path: str) -> dict[str, Tensor]:
    """Return the tensors of a training checkpoint in either layout, with SpikingJelly's keys."""
    with torch.serialization.safe_globals([argparse.Namespace]):
        saved = torch.load(path, map_location="cpu", weights_only=True)
    state, renamed = saved.get("model", saved), {}
    for key, tensor in state.items():
        for pattern, replacement in _KEY_REPLACEMENTS.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    args = saved.get("args") or {}
    args = args if isinstance(args, dict) else vars(args)
    # The authors' logs call SEW networks `spiking_resnet` too, but those set `connect_f='add'`.
    default = None if str(args.get("model")).startswith("spiking_resnet") else "ADD"
    step_count, connection = (
        args.get("T", STEP_COUNT),
        args.get("connect_f", args.get("cnf", default)),
    )
    if (step_count, str(connection).upper()) != (STEP_COUNT, "ADD"):
        raise InputError(
            f"{path} was trained with T = {step_count} and the connection {connection}, but this "
            f"network has T = {STEP_COUNT} and ADD. {_DOWNLOAD_HINT}"
        )
    return renamed


def _check_spiking_weights(model: nn.Module, name: str, path: str) -> None:
    """Reject the weights of a non-spiking ResNet, which have the same names and shapes.

    The stored batch-norm statistics are compared with those that the weights produce with spiking
    neurons and with ReLUs.
    """
    state, relu_network = model.state_dict(), models.get_model(name.removeprefix("sew_"))
    relu_network.fc = copy.deepcopy(model.fc)
    relu_network.load_state_dict(state)

    def measure_mismatch(network: nn.Module) -> float:
        new = _calibrate_batch_norms(network).state_dict()
        layers = [key.removesuffix("var") for key in state if key.endswith("running_var")]
        shifts = [(new[f"{n}mean"] - state[f"{n}mean"]) / state[f"{n}var"].sqrt() for n in layers]
        return float(torch.cat(shifts).abs().nanmedian())

    relu_mismatch = measure_mismatch(relu_network)
    if relu_mismatch < _MAX_MISMATCH and 2 * relu_mismatch < measure_mismatch(copy.deepcopy(model)):
        raise InputError(
            f"{path} holds the weights of a ResNet that does not spike. {_DOWNLOAD_HINT}"
        )
