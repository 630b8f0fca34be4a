"""The registry of network loaders. Weights load completely, or loading fails."""

import difflib
import hashlib
import pkgutil
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

from datamodules.errors import InputError, format_exception, format_truncated_list
from datamodules.resizing import CropMode, Interpolation
from encoders.backbones.spec import MODULE, PRETRAINED, UNTRAINED, BackboneSpec

PIXELS = "pixels"
OPEN_CLIP = "open_clip:"
IMAGENET_SIZE_PX = 224
_PIXELS_SIZE_PX = 32
# The prefix of a backbone's name -> "module:function", which maps a BackboneSpec to a Network and
# is imported on first use. All other names are timm's.
NETWORK_LOADERS = {
    "open_clip": "encoders.backbones.open_clip_loader:load_open_clip",
    "spikingjelly": "encoders.backbones.sew:load_sew_resnet",
    "torchvision": "encoders.backbones.torchvision_loader:load_torchvision",
    "vmamba": "encoders.backbones.vmamba:load_vmamba",
}
_TIMM_LOADER = "encoders.backbones.timm_loader:load_timm"
# All threads share the default generator.
_GENERATOR_LOCK = threading.RLock()


@dataclass
class Network:
    """A module, with its preprocessing and the layout of its layers' outputs.

    Attributes:
        module: Takes (n, 3, size_px, size_px) normalized images, from several threads at once.
            Layers of a spiking network return (steps, n, channels, height, width).
        weights_digest: The result of `hash_weights`.
        size_px: Side length of the input.
        mean: Per channel, for pixel values from 0 to 1. By default ImageNet's.
        std: Per channel, on the same scale.
        stages: Layer names from shallow to deep, from which the default taps are selected. In a
            spiking network these layers return spike counts.
        compute_stage_maps: Maps an input to the library's own (n, channels, rows, columns) map
            per stage. With it, the layers that compute these maps replace `stages`.
        trace_layouts: Find each tap's grid and class token by tracing the probe image's positions
            through the module. Otherwise they follow from its shape and the next two attributes,
            as they do for checkpoints that were fitted without tracing.
        prefix_token_count: Number of tokens before a transformer's patch tokens.
        channels_last: Whether maps with an ambiguous shape are (n, height, width, channels).
        is_spiking: Run it unmodified and in float32, because rounding flips spikes.
        is_user_module: Run it unmodified, on contiguous inputs and from one thread at a time.
        pad_px: How much of `size_px` is zero padding.
        interpolation: The filter of the published transform.
        crop: The fraction of each side that the published transform keeps after resizing.
        crop_mode: As in `PixelFormat`; None if there is no such transform.
        transform_input: The module's argument of that name, if it has one.
    """

    module: nn.Module
    weights_digest: str
    size_px: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    stages: list[str] = field(default_factory=list)
    prefix_token_count: int = 0
    channels_last: bool = False
    is_spiking: bool = False
    is_user_module: bool = False
    pad_px: int = 0
    interpolation: Interpolation = "bicubic"
    crop: float = 1.0
    crop_mode: CropMode | None = None
    transform_input: bool | None = None
    compute_stage_maps: Callable[[Tensor], list[Tensor]] | None = None
    trace_layouts: bool = False

    def normalize_pixels(self, pixels: Tensor, exact: bool = False) -> Tensor:
        """Convert (n, height, width, 3) uint8 pixels to the module's input, including padding.

        With `exact`, and for a user's module, it has the rounding and the memory format of
        torchvision's transforms. Otherwise it takes one operation, and stays channels last.
        """
        exact = exact or self.is_user_module
        mean, std, offset, factor = _get_normalization(self.mean, self.std, pixels.device)
        values = pixels.float()
        inputs = (values / 255 - mean) / std if exact else torch.addcmul(offset, values, factor)
        if self.pad_px:
            inputs = nn.functional.pad(inputs, (0, 0, 0, self.pad_px, 0, self.pad_px))
        inputs = inputs.permute(0, 3, 1, 2)
        return inputs.contiguous() if exact else inputs


@cache
@torch.inference_mode(False)
def _get_normalization(
    mean: tuple[float, ...], std: tuple[float, ...], device: torch.device
) -> tuple[Tensor, ...]:
    """Return the (3,) mean, SD, offset and factor; cached, as a copy to a GPU synchronizes it."""
    means, sds = torch.tensor([mean, std], dtype=torch.float32, device=device)
    return means, sds, -means / sds, 1 / (255 * sds)


@contextmanager
def use_default_modes() -> Iterator[None]:
    """Override the calling thread's inference mode, grad mode, autocast and default device."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        yield


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Build a network from `seed`, whatever the caller's modes, and restore the random state."""
    with _GENERATOR_LOCK, use_default_modes(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def load_network(spec: BackboneSpec) -> Network:
    """Build the network of `spec` on the CPU."""
    _check_spec(spec)
    load: Callable[[BackboneSpec], Network] = _load_pixels
    fix = "Check that the file is complete and was saved from this architecture."
    if spec.weights == PRETRAINED:
        fix = "Check the name and the network connection, or set weights to a local file."
    if spec.module is not None or spec.module_fingerprint or spec.weights == MODULE:
        load = pkgutil.resolve_name("encoders.backbones.user_module:load_user_module")
        fix = "The module must be initialized and support copy.deepcopy."
    elif spec.name != PIXELS:
        load = pkgutil.resolve_name(NETWORK_LOADERS.get(spec.name.partition(":")[0], _TIMM_LOADER))
    with use_seed(spec.seed):
        try:
            network = load(spec)
        except InputError:
            raise
        except Exception as error:  # Each hub and file format has its own exception types.
            raise InputError(
                f"Cannot load the weights of '{spec.name}' ({spec.weights}): "
                f"{format_exception(error)} {fix}"
            ) from error
    mean, std = tuple(spec.mean or network.mean), tuple(spec.std or network.std)
    return replace(network, pad_px=spec.pad_px, mean=mean, std=std)


def hash_weights(module: nn.Module) -> str:
    """Return a SHA-256 of the floating-point state, without names, which libraries change."""

    def hash_tensor(tensor: Tensor) -> bytes:
        return hashlib.sha256(tensor.float().contiguous().numpy().data).digest()

    state = module.state_dict().values()
    tensors = [value for value in state if isinstance(value, Tensor) and value.is_floating_point()]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return hashlib.sha256(b"".join(sorted(pool.map(hash_tensor, tensors)))).hexdigest()


def suggest_names(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence with the closest matches of a misspelled `name`, or an empty string."""
    matches = difflib.get_close_matches(name, list(known_names), n=3)
    return f" Did you mean {format_truncated_list(matches)}?" if matches else ""


def _check_spec(spec: BackboneSpec) -> None:
    if not 0 <= spec.pad_px < (1 if spec.size_px is None else spec.size_px):
        raise InputError(
            f"size_px of '{spec.name}' must be at least 1 and greater than pad_px, but they are "
            f"{spec.size_px} and {spec.pad_px}."
        )
    if spec.keep_aspect and (spec.pad_px or spec.crop):
        raise InputError(f"'{spec.name}' has keep_aspect, so it takes neither pad_px nor crop.")
    if spec.has_weights_file and spec.name != PIXELS and not Path(spec.weights).is_file():
        raise InputError(
            f"There is no weights file {spec.weights} for '{spec.name}'. "
            f"Set weights to a file, to '{PRETRAINED}' or to '{UNTRAINED}'."
        )


def _load_pixels(spec: BackboneSpec) -> Network:
    return Network(nn.Identity(), "", spec.size_px or _PIXELS_SIZE_PX, (0.0,) * 3, (1.0,) * 3)
