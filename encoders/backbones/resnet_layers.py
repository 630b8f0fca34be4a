"""The layers of a ResNet that Zhang et al. 2024 compare: 17 in a ResNet18."""

import re

from datamodules.errors import InputError

# Depth -> (blocks per stage, activations per block)
RESNET_LAYOUTS = {
    "18": ((2, 2, 2, 2), 2),
    "34": ((3, 4, 6, 3), 2),
    "50": ((3, 4, 6, 3), 3),
    "101": ((3, 4, 23, 3), 3),
    "152": ((3, 8, 36, 3), 3),
}


def list_resnet_layers(backbone: str) -> list[str]:
    """Return the stem's activation, and each block's inner activations and output.

    The paper does not say whether a spiking block is read before or after it adds its shortcut.
    Reading it afterwards taps the spiking and the non-spiking network at the same layer.
    """
    match = re.fullmatch(r"(spikingjelly:sew_)?resnet(\d+)(\..+)?", backbone)
    if match is None or match[2] not in RESNET_LAYOUTS:
        raise InputError(
            f"'{backbone}' is neither one of timm's plain ResNets nor a SEW-ResNet. List its taps."
        )
    block_counts, activation_count = RESNET_LAYOUTS[match[2]]
    activation = "sn" if match[1] else "act"
    layers = [f"{activation}1"]
    for stage, block_count in enumerate(block_counts, 1):
        for block in (f"layer{stage}.{index}" for index in range(block_count)):
            layers += [*(f"{block}.{activation}{n}" for n in range(1, activation_count)), block]
    return layers
