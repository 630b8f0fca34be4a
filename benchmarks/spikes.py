"""The spike paper's computations at their published size, on simulated data.

    python -m benchmarks.spikes

The scikit-learn loop takes minutes, so it is timed on a sample of its fits and scaled up.
"""

import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from rsatoolbox.data import Dataset
from rsatoolbox.rdm import calc_rdm, compare
from sklearn.linear_model import Ridge
from spikingjelly.activation_based import functional, neuron
from spikingjelly.activation_based.model import sew_resnet
from torch import Tensor

from benchmarks.processes import time_cli_call, time_cli_process
from benchmarks.timing import (
    DEVICE,
    create_scratch_directory,
    measure_best_time,
    print_header,
    print_row,
)
from datamodules.images import Stimulus
from datamodules.io.image_files import find_images, open_stimuli
from datamodules.simulators.tuning import draw_scene
from encoders import BackboneSpec
from encoders.features import FeaturePipeline
from encoders.spikes.trajectory import get_layer_taps
from numerics.ridge_covariates import CovariateRidge
from numerics.rsa import compare_rdms, compute_rdm

IMAGE_COUNT, UNIT_COUNT, WINDOW_COUNT, FOLD_COUNT = 80, 1796, 21, 8
SAMPLED_TARGET_COUNT = 500


def print_comparison(
    label: str, ventralis_s: float, reference: str, reference_s: float, agreement: str
) -> None:
    times = f"{ventralis_s:.3g} s", f"{reference}: {reference_s:.3g} s"
    print_row([label, *times, f"{reference_s / ventralis_s:.1f}x", agreement])


def compare_preceding_rates() -> None:
    torch.manual_seed(0)
    features = 100 * torch.randn(FOLD_COUNT, IMAGE_COUNT, 32, dtype=torch.float64)
    rates = 20 * torch.rand(IMAGE_COUNT, UNIT_COUNT * WINDOW_COUNT, 9).cumsum(2)
    covariates, responses, fold = (
        rates[..., :8],
        rates[..., 8],
        torch.arange(IMAGE_COUNT) % FOLD_COUNT,
    )

    def fit_batched() -> Tensor:
        problem, predicted = (
            CovariateRidge(responses.to(DEVICE), covariates.to(DEVICE)),
            0 * responses,
        )
        for index, design in enumerate(features.to(DEVICE)):
            train = (fold != index).to(DEVICE)
            fit = problem.fit(design, train, alpha=1.0)
            predicted[fold == index] = fit.predict(design[~train], problem.covariates[~train]).to(
                responses
            )
        return predicted

    def fit_per_target() -> np.ndarray:
        predicted = np.empty((IMAGE_COUNT, SAMPLED_TARGET_COUNT))
        for index, design in enumerate(features.numpy()):
            train = (fold != index).numpy()
            for target in range(SAMPLED_TARGET_COUNT):
                x, y = (
                    np.hstack([design, covariates[:, target]]),
                    responses[:, target].double().numpy(),
                )
                predicted[~train, target] = Ridge(1.0).fit(x[train], y[train]).predict(x[~train])
        return predicted

    (ventralis_s, actual), (sample_s, expected) = (
        measure_best_time(fit_batched),
        measure_best_time(fit_per_target),
    )
    error = np.abs(actual[:, :SAMPLED_TARGET_COUNT].numpy() - expected).max()
    loop_s = sample_s * responses.shape[1] / SAMPLED_TARGET_COUNT
    print_comparison(
        "One + PreFR layer", ventralis_s, "scikit-learn", loop_s, f"within {error:.0e} spikes/s"
    )


@torch.inference_mode()
def time_spikingjelly(
    pipeline: FeaturePipeline, stimuli: list[Stimulus], batch_size: int
) -> tuple[float, list[Tensor]]:
    (backbone,), outputs = pipeline.backbones, []
    model = sew_resnet.sew_resnet18(cnf="ADD", spiking_neuron=neuron.IFNode).eval().to(DEVICE)
    functional.set_step_mode(model, "m")
    model.load_state_dict(backbone.network.module.state_dict())
    for tap in backbone.spec.taps:
        model.get_submodule(tap.layer).register_forward_hook(
            lambda *call: outputs.append(call[2].transpose(0, 1).byte().cpu())
        )
    start = time.perf_counter()
    for offset in range(0, len(stimuli), batch_size):
        pixels = torch.stack(
            [image.load_pixels(224) for image in stimuli[offset : offset + batch_size]]
        )
        model(
            backbone.network.normalize_pixels(pixels.to(DEVICE)).contiguous().repeat(4, 1, 1, 1, 1)
        )
        functional.reset_net(model)
    return time.perf_counter() - start, [torch.cat(outputs[tap::17]) for tap in range(17)]


def compare_spiking_features(directory: Path) -> Tensor:
    for index in range(IMAGE_COUNT):
        Image.fromarray(draw_scene(index, 0)).resize((224, 224)).save(directory / f"{index}.png")
    spec = BackboneSpec("spikingjelly:sew_resnet18", "untrained")
    spec.taps = get_layer_taps(spec)
    pipeline, stimuli = FeaturePipeline([spec]).to(DEVICE), open_stimuli(find_images(directory))
    ventralis_s, _ = measure_best_time(
        partial(pipeline.read_features, stimuli, pipeline.features[-1:]), budget_s=0
    )
    for batch_size in (2, 16):
        reference_s, expected = time_spikingjelly(pipeline, stimuli, batch_size)
        mismatch_count = sum(
            int((pipeline.read_features(stimuli, [tap]) != spikes.flatten(1)).sum())
            for tap, spikes in zip(pipeline.features, expected, strict=True)
        )
        reference = f"SpikingJelly in batches of {batch_size}"
        label, agreement = "SEW-ResNet18, 17 layers of 80 images", f"{mismatch_count} spikes differ"
        print_comparison(label, ventralis_s, reference, reference_s, agreement)
    return pipeline.read_features(stimuli, pipeline.features[4:5])


def compare_rsa(features: Tensor) -> None:
    rates = torch.rand(len(features), UNIT_COUNT)

    def run_rsatoolbox() -> float:
        pair = (calc_rdm(Dataset(x.numpy()), "correlation") for x in (features, rates))
        return float(compare(*pair, method="spearman")[0, 0])

    ventralis_s, actual = measure_best_time(
        lambda: compare_rdms(compute_rdm(features), compute_rdm(rates))
    )
    reference_s, expected = measure_best_time(run_rsatoolbox)
    agreement = f"within {abs(actual - expected):.0e}"
    print_comparison("RSA of one layer", ventralis_s, "rsatoolbox", reference_s, agreement)


def time_layer_study(directory: Path) -> None:
    size = f"--images={IMAGE_COUNT}", f"--targets={UNIT_COUNT}", "--subjects=1", "--repeats=12"
    time_cli_call("simulate", "spikes-table", directory / "data", *size)
    flags = f"--data.root={directory / 'data'}", f"--run_dir={directory / 'run'}"
    cost = time_cli_process("study", "layers", "--sew_weights=untrained", *flags)
    print_row(["`study layers`, both networks", cost, "", "", ""])


def main() -> None:
    print_header(["Work", "Ventralis", "Peer", "Ratio", "Agreement"])
    compare_preceding_rates()
    with create_scratch_directory() as directory:
        compare_rsa(compare_spiking_features(directory))
    with create_scratch_directory() as directory:
        time_layer_study(directory)


if __name__ == "__main__":
    main()
