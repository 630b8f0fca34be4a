"""Features of one small model per timm module, against timm's own.

`python -m benchmarks.families NAME...` checks only the named models.
"""

import inspect
import sys
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from benchmarks.timing import create_scratch_directory, print_header, print_row
from datamodules import InputError
from encoders.backbones import BackboneSpec, Tap
from ventralis import extract_features

TOLERANCE = 1e-4
# A small member of each module, and the members whose structure differs from it
_MODELS = """
beit_base_patch16_224 botnet26t_256 halonet26t lambda_resnet26t repvgg_a0 mobileone_s0
cait_xxs24_224 coat_lite_tiny coat_tiny convit_tiny convmixer_1024_20_ks9_p14 convnext_atto
cpubone_nano crossvit_tiny_240 csatv2 cs3darknet_s cspnext_tiny davit_tiny deepseek_vit_412m
deit_tiny_distilled_patch16_224 densenet121 dla46_c dpn48b edgenext_xx_small efficientformer_l1
efficientformerv2_s0 tf_efficientnet_b0 efficientvim_m1 efficientvit_b0 efficientvit_m0 emo_1m
emo2_1m eva02_tiny_patch14_224 vit_tiny_patch16_dinov3_qkvb fasternet_t0 fastvit_sa12
focalnet_tiny_srf gcvit_xxtiny gemma4_vit_167m ghostnetv2_100 hardcorenas_a hgnetv2_b0
hiera_tiny_224 hieradet_small hrnet_w18_small iformer_t inception_next_atto inception_resnet_v2
inception_v3 inception_v4 lcnetv2_small levit_128s levit_conv_128s lowformer_b0 mambaout_femto
maxvit_pico_rw_256 coatnet_pico_rw_224 poolformer_s12 caformer_s18 mixer_s32_224 gmlp_ti16_224
mobilenetv3_small_050 mobilenetv4_hybrid_medium mobilenetv5_base mobilevit_xxs mobilevitv2_050
mvitv2_tiny mvitv2_small_cls naflexvit_base_patch16_gap nasnetalarge nest_tiny nextvit_small
test_nfnet pit_ti_distilled_224 pnasnet5large pvt_v2_b0 qwen3_vit_88m rdnet_tiny regnety_002
repghostnet_050 repvit_m0_9 res2net50_48w_2s resnest14d resnet18 resnetv2_18 rexnet_100 selecsls42
legacy_seresnet18 sequencer2d_s shvit_s1 skresnet18 starnet_s050 swiftformer_xs
swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 swinv2_cr_tiny_224 tiny_vit_5m_224 tinynext_t
tnt_s_patch16_224 tresnet_m twins_pcpvt_small twins_svt_small vgg11_bn visformer_tiny
vit_tiny_patch16_224 vit_wee_patch16_reg1_gap_256 vit_tiny_r_s16_p8_224 test_vit_relpos
samvit_base_patch16_224 vitamin_small_224 volo_d1_224 ese_vovnet19b_slim_dw legacy_xception
xception41p xcit_nano_12_p16_224
"""
# These families have no small member, so they are built with fewer blocks.
_DEPTHS = {"deepseek_vit_412m": 2, "gemma4_vit_167m": 2, "qwen3_vit_88m": 2}


def create_random_model(name: str, **options: Any) -> Any:
    """Build a model whose residual branches, norms and tokens all affect its output."""
    torch.manual_seed(0)
    model = timm.create_model(name, **options)
    for key, values in model.state_dict().items():
        if key.endswith("running_var"):
            values.uniform_(0.8, 1.25)
        elif values.is_floating_point() and values.numel() > 1 and values.min() == values.max():
            # Zeros and layer scales become about 0.1, and ones stay near 1.
            values.add_(torch.randn_like(values) * 0.1)
    return model.eval()


def compute_error(actual: Any, expected: Tensor) -> float:
    """Return the largest difference, relative to the largest expected value."""
    if tuple(actual.shape) != tuple(expected.shape):
        return float("inf")
    return float((torch.as_tensor(actual) - expected).abs().max() / expected.abs().max())


@torch.no_grad()
def compare_features(name: str, directory: Path) -> tuple[list[str], float]:
    """Return the default taps of a timm model, and their largest error, pooled or not."""
    model = create_random_model(name)
    state = {key: value.clone().contiguous() for key, value in model.state_dict().items()}
    save_file(state, path := directory / "weights.safetensors")
    config = timm.data.resolve_model_data_config(model)
    images = np.random.RandomState(1).randint(0, 256, (2, *config["input_size"][1:], 3), "u1")
    inputs = (torch.tensor(images) / 255 - torch.tensor(config["mean"])) / torch.tensor(
        config["std"]
    )
    inputs = inputs.permute(0, 3, 1, 2).contiguous()
    has_class_token = getattr(model, "cls_token", None) is not None and (
        "return_prefix_tokens" in inspect.signature(model.forward_intermediates).parameters
    )
    options = {"return_prefix_tokens": True} if has_class_token else {}
    stages = model.forward_intermediates(inputs, intermediates_only=True, **options)
    stages = stages[:: -max(1, len(stages) // 4)][:4][::-1]
    maps = [stage[0] for stage in stages] if has_class_token else stages
    pooled = extract_features(images, BackboneSpec(name, str(path)), "float32")
    taps = [Tap(layer, "none") for layer in pooled]
    expected = [*(adaptive_avg_pool2d(x, min(3, x.shape[-1])) for x in maps), *maps]
    if has_class_token:
        taps += [Tap(layer, "class") for layer in pooled]
        expected += [prefix_tokens[:, 0] for _, prefix_tokens in stages]
    unpooled = extract_features(images, BackboneSpec(name, str(path), taps=taps), "float32")
    actual = [*pooled.values(), *unpooled.values()]
    if len(actual) != len(expected):
        return list(pooled), float("inf")
    return list(pooled), max(map(compute_error, actual, expected))


def main() -> None:
    names, errors = sys.argv[1:] or _MODELS.split(), []
    print_header(["Model", "Default taps", "Largest relative error"])
    for name in names:
        options = {"depth": _DEPTHS[name]} if name in _DEPTHS else {}
        with (
            create_scratch_directory() as directory,
            patch("timm.create_model", partial(timm.create_model, **options)),
        ):
            try:
                layers, error = compare_features(name, directory)
            except InputError as refusal:
                print_row([name, refusal, "refused"])
                continue
        errors.append(error)
        print_row([name, " ".join(layers), f"{error:.0e}"])
    equal_count = sum(error <= TOLERANCE for error in errors)
    print(f"\n{equal_count} of {len(names)} models are within {TOLERANCE:g} of timm's features.")
    sys.exit(equal_count < len(names))


if __name__ == "__main__":
    main()
