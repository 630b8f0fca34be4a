"""Citations that several pages share. Each page defines those that only it needs."""

from collections.abc import Iterable

VENTRALIS = (
    "The Ventralis developers. Ventralis: predicts what an image does to a viewer. Software."
)
RIDGE = (
    "Hoerl AE, Kennard RW (1970). Ridge regression: biased estimation for nonorthogonal problems. "
    "Technometrics 12, 55-67."
)
FALSE_DISCOVERY_RATE = (
    "Benjamini Y, Hochberg Y (1995). Controlling the false discovery rate: a practical and "
    "powerful approach to multiple testing. Journal of the Royal Statistical Society B 57, 289-300."
)
NSD = (
    "Allen EJ et al. (2022). A massive 7T fMRI dataset to bridge cognitive neuroscience and "
    "artificial intelligence. Nature Neuroscience 25, 116-126."
)
PISKOVSKYI = (
    "Piskovskyi V, Chimisso R, Patania S, Foulsham T, Vizzari G, Ognibene D (2024). "
    "Generalizability analysis of deep learning predictions of human brain responses to augmented "
    "and semantically novel visual stimuli. arXiv:2410.04497."
)
# Keyed by a substring of the backbone's lowercase name.
_BACKBONE_CITATIONS = {
    "alexnet": "Krizhevsky A, Sutskever I, Hinton GE (2012). ImageNet classification with deep "
    "convolutional neural networks. NeurIPS.",
    "resnet": "He K, Zhang X, Ren S, Sun J (2016). Deep residual learning for image recognition. "
    "CVPR.",
    "sew_": "Fang W et al. (2021). Deep residual learning in spiking neural networks. NeurIPS.",
    "convnext": "Liu Z et al. (2022). A ConvNet for the 2020s. CVPR.",
    "dinov2": "Oquab M et al. (2023). DINOv2: learning robust visual features without "
    "supervision. arXiv:2304.07193.",
    "eva02": "Fang Y et al. (2023). EVA-02: a visual representation for Neon Genesis. "
    "arXiv:2303.11331.",
    "vmamba": "Liu Y et al. (2024). VMamba: visual state space model. arXiv:2401.10166.",
    "coca": "Yu J et al. (2022). CoCa: contrastive captioners are image-text foundation models. "
    "arXiv:2205.01917.",
    "openai": "Radford A et al. (2021). Learning transferable visual models from natural language "
    "supervision. ICML.",
    "open_clip:": "Ilharco G et al. (2021). OpenCLIP. Software, doi:10.5281/zenodo.5143773.",
}


def get_backbone_citations(names: Iterable[str]) -> list[str]:
    """Return the citations of the known networks among `names`."""
    citations = _BACKBONE_CITATIONS.items()
    return [citation for name in names for key, citation in citations if key in name.lower()]
