"""The six saliency metrics by pysaliency, as a reference."""

import sys
from unittest.mock import MagicMock, patch

import numpy as np
from torch import Tensor


def compute_pysaliency_scores(
    values: Tensor, density: Tensor, points: Tensor, others: Tensor
) -> dict[str, float]:
    """Take the same arguments as `numerics.saliency.compute_saliency_scores`."""
    # pysaliency 0.2.22 uses two names that setuptools and NumPy have since removed.
    sys.modules.setdefault("pkg_resources", MagicMock())
    from pysaliency import metrics, roc

    predicted, measured = values.double().numpy(), density.double().numpy()
    fixated, shuffled = (predicted[tuple(yx.T.numpy())] for yx in (points, others))
    with patch.object(np, "trapz", np.trapezoid, create=True):
        return {
            "r": metrics.CC(predicted, measured),
            "nss": metrics.NSS(predicted, points[:, 1].numpy(), points[:, 0].numpy()).mean(),
            "auc": roc.general_roc(fixated, predicted.ravel())[0],
            "sauc": roc.general_roc(fixated, shuffled)[0],
            "kl": metrics.MIT_KLDiv(predicted, measured),
            "sim": metrics.SIM(predicted, measured),
        }
