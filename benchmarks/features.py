"""Feature extraction from image files, compared with reference scripts that use the same taps.

    python -m benchmarks.features [IMAGE_DIRECTORY] [--networks NAME ...] [--images COUNT]

Three timm networks are compared with a plain float32 loop. The published SEW-ResNet and CoCa, with
random weights, are compared with the DataLoader and bfloat16 autocast of `benchmarks.peer`.

By default it simulates 425 px JPEG files. Neither time includes loading the network. Ventralis
starts with an empty cache, and includes checking and hashing the files and optimizing the network.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import timm
import torch
from spikingjelly.activation_based import functional, neuron
from spikingjelly.activation_based.model import sew_resnet
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cosine_similarity
from torch.utils.flop_counter import FlopCounterMode
from torchvision import transforms

from benchmarks import peer
from benchmarks.processes import save_photos
from benchmarks.timing import (
    DEVICE,
    USE_RANDOM_WEIGHTS,
    WEIGHTS,
    GpuUtilization,
    create_scratch_directory,
    measure_best_time,
    print_header,
    print_row,
    record_gpu_utilization,
)
from benchmarks.whole_job_peer import POOL_SIZE, SIZE_PX, run_timm_loop
from datamodules.io.feature_cache import FeatureCache
from datamodules.io.image_files import find_images, open_stimuli
from encoders import BackboneSpec, Tap
from encoders.backbones import Backbone
from encoders.backbones.sew import STEP_COUNT
from encoders.features import FeaturePipeline
from ventralis.config import load_config

IMAGE_COUNT = 8192 if DEVICE.type == "cuda" else 256
LAYERS = {
    "resnet18.tv_in1k": ["layer1", "layer2", "layer3", "layer4"],
    "resnet50.a1_in1k": ["layer1", "layer2", "layer3", "layer4"],
    "vit_small_patch14_dinov2.lvd142m": ["blocks.2", "blocks.5", "blocks.8", "blocks.11"],
}
PUBLISHED_CONFIGS = {"sew": "spikes/sew_resnet18", "coca": "meaning/deepmeaning"}
# CoCa is too slow on a CPU for `IMAGE_COUNT` images.
MAX_PUBLISHED_IMAGE_COUNT = None if DEVICE.type == "cuda" else 32


def run_pipeline(pipeline: FeaturePipeline, paths: dict[str, Path]) -> Tensor:
    pipeline.release_memory()
    pipeline.set_cache_factory(FeatureCache)  # Opens the current cache directory.
    return pipeline.read_features(open_stimuli(paths), pipeline.features)


def time_extraction(extract: Callable[[], Tensor]) -> tuple[float, Tensor, GpuUtilization]:
    """Return the seconds, features and utilization of the faster of two calls with empty caches."""
    runs = []
    for _ in range(2):
        with create_scratch_directory(), record_gpu_utilization() as utilization:
            runs.append((*measure_best_time(extract, budget_s=0), utilization))
    return min(runs, key=lambda run: run[0])


def measure_peak_flops(precision: str) -> float:
    """Return the FLOP/s of a large matrix product, in the faster of torch's two backends."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(side, side, dtype=getattr(torch, precision), device=DEVICE)
    maps = matrix.view(-1, 16, 16, side).permute(0, 3, 1, 2)
    kernels = (
        partial(torch.mm, matrix, matrix),
        partial(torch.conv2d, maps, matrix[..., None, None]),
    )
    return 2 * len(matrix) ** 3 / min(measure_best_time(kernel)[0] for kernel in kernels)


def compare_backbones(names: list[str], paths: dict[str, Path]) -> None:
    print_header(
        ["Backbone", "Precision", "Ventralis", "Plain loop", "Ratio", "Least cosine", "Of the peak"]
    )
    for name in names:
        layers = LAYERS[name]
        taps = [Tap(layer, POOL_SIZE) for layer in layers]
        spec = BackboneSpec(name, WEIGHTS, SIZE_PX, taps, interpolation="bicubic")  # As the peer
        indices = [int(layer.removeprefix("blocks.").removeprefix("layer")) for layer in layers]
        size = {"img_size": SIZE_PX} if name.startswith("vit") else {}
        torch.manual_seed(spec.seed)
        model = timm.create_model(
            name, not USE_RANDOM_WEIGHTS, features_only=True, out_indices=indices, **size
        )
        reference_s, expected = measure_best_time(
            partial(run_timm_loop, model.eval().to(DEVICE), list(paths.values())), 15
        )
        pipeline = FeaturePipeline([spec]).to(DEVICE)
        ventralis_s, features, _ = time_extraction(partial(run_pipeline, pipeline, paths))
        precision = pipeline.describe()[0]["precision"]
        rates = [f"{len(paths) / time_s:.1f} images/s" for time_s in (ventralis_s, reference_s)]
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            run_timm_loop(model, list(paths.values())[:1])
        efficiency = (
            counter.get_total_flops() * len(paths) / ventralis_s / measure_peak_flops(precision)
        )
        cosine = cosine_similarity(features.cpu(), expected).min()
        speedup = f"{reference_s / ventralis_s:.1f}x"
        print_row([name, precision, *rates, speedup, f"{cosine:.5f}", f"{efficiency:.0%}"])


def create_sew_extractor(backbone: Backbone) -> Callable[[Tensor], list[Tensor]]:
    """Return SpikingJelly's own multi-step network, with the weights and the tap of `backbone`."""
    model = sew_resnet.sew_resnet18(cnf="ADD", spiking_neuron=neuron.IFNode).eval().to(DEVICE)
    functional.set_step_mode(model, "m")
    model.load_state_dict(backbone.network.module.state_dict())
    outputs, network = [], backbone.network
    layer = model.get_submodule(backbone.spec.taps[0].layer)
    layer.register_forward_hook(lambda *call: outputs.append(call[2].transpose(0, 1).byte()))
    mean, std = torch.tensor([network.mean, network.std], device=DEVICE)[..., None, None]

    def extract_spikes(images: Tensor) -> list[Tensor]:
        model(((images - mean) / std).repeat(STEP_COUNT, 1, 1, 1, 1))
        functional.reset_net(model)
        return [outputs.pop()]

    return extract_spikes


def compare_published_network(name: str, paths: dict[str, Path]) -> None:
    (spec,) = load_config(PUBLISHED_CONFIGS[name]).model.pipeline.specs
    pipeline = FeaturePipeline([spec := replace(spec, weights="untrained")]).to(DEVICE)
    resize = peer.RESIZE
    if name == "sew":
        extractor = create_sew_extractor(pipeline.backbones[0])
        resize = transforms.Compose(
            [
                transforms.Resize(round(SIZE_PX / spec.crop), peer.RESIZE.interpolation),
                transforms.CenterCrop(SIZE_PX),
            ]
        )
    else:
        torch.manual_seed(spec.seed)
        extractor = peer.create_extractor(spec.to_settings())
    files = list(paths.values())
    runs = (
        time_extraction(partial(run_pipeline, pipeline, paths)),
        time_extraction(lambda: peer.extract_features(files, [extractor], resize)[0].cpu()),
    )
    times_s, (actual, expected), utilizations = zip(*runs, strict=True)
    rates = [f"{len(paths) / time_s:.1f} images/s" for time_s in times_s]
    if name == "sew":  # Untrained spikes are chaotic, so the comparison needs identical pixels.
        stimuli = open_stimuli(dict(islice(paths.items(), 16)))
        pixels = torch.stack([stimulus.load_pixels(SIZE_PX, spec.crop) for stimulus in stimuli])
        with torch.no_grad():
            (spikes,) = extractor(pixels.to(DEVICE).permute(0, 3, 1, 2) / 255)
        actual, expected = actual[: len(stimuli)], spikes.flatten(1).cpu()
    cosine = cosine_similarity(actual.cpu(), expected.float()).min()
    print_row(
        [spec.name, *rates, f"{times_s[1] / times_s[0]:.1f}x", *utilizations, f"{cosine:.5f}"]
    )


def main() -> None:
    parser, names = argparse.ArgumentParser(), [*LAYERS, *PUBLISHED_CONFIGS]
    parser.add_argument("directory", nargs="?", type=Path)
    parser.add_argument("--networks", nargs="+", choices=names, default=names)
    parser.add_argument("--images", type=int, default=IMAGE_COUNT)
    options = parser.parse_args()
    with create_scratch_directory() as directory:
        if options.directory is None:
            save_photos(directory, range(options.images))
        paths = dict(islice(find_images(options.directory or directory).items(), options.images))
        if timm_names := [name for name in options.networks if name in LAYERS]:
            compare_backbones(timm_names, paths)
        if published_names := [name for name in options.networks if name in PUBLISHED_CONFIGS]:
            print()
            utilization_titles = "Our GPU utilization", "The peer's"
            print_header(
                ["Backbone", "Ventralis", "Peer", "Ratio", *utilization_titles, "Least cosine"]
            )
            paths = dict(islice(paths.items(), MAX_PUBLISHED_IMAGE_COUNT))
            for name in published_names:
                compare_published_network(name, paths)


if __name__ == "__main__":
    main()
