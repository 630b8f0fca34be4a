"""Means, confidence intervals and tests of per-scene scores."""

from typing import Any

import pandas as pd
import scipy
import torch

from numerics.statistics import compute_bootstrap_interval, run_t_test

# Optional score columns, and the keys of their means.
_MEAN_KEYS = {"patch_r": "patch_r", "sd": "mean_sd"}


def compute_mean_interval(values: "pd.Series[float]") -> dict[str, Any]:
    """Return `n`, `mean` and the bootstrap `ci_low` and `ci_high` of the non-NaN `values`."""
    low, high = compute_bootstrap_interval(torch.tensor(values.to_numpy(float))[:, None])
    mean, count = float(values.mean()), int(values.count())
    return {"n": count, "mean": mean, "ci_low": float(low), "ci_high": float(high)}


def compute_paired_test(differences: "pd.Series[float]") -> dict[str, Any]:
    """Return `n`, `mean`, `ci_low`, `ci_high`, `t`, `p` and `d` of within-scene `differences`."""
    test = run_t_test(torch.tensor(differences.to_numpy(float))[:, None])
    return {key: float(value) for key, value in vars(test).items()} | {"n": int(test.n)}


def summarize_scene_scores(scores: pd.DataFrame) -> dict[str, Any]:
    """Average `r` overall and by `category`, and compare indoor with outdoor by Welch's test."""
    categories = scores[scores["category"] != ""].groupby("category")
    summary = _average_scores(scores) | {
        "median_r": float(scores["r"].dropna().median()),
        "by_category": {name: _average_scores(rows) for name, rows in categories},
    }
    indoor, outdoor = (
        scores["r"][scores["category"].str.startswith(prefix)].dropna()
        for prefix in ("indoor", "outdoor")
    )
    if min(len(indoor), len(outdoor)) > 1:
        test = scipy.stats.ttest_ind(indoor, outdoor, equal_var=False)
        values = indoor.mean() - outdoor.mean(), *test.confidence_interval(), *test, test.df
        keys = "difference", "ci_low", "ci_high", "t", "p", "df"
        summary["indoor_minus_outdoor"] = dict(zip(keys, map(float, values), strict=True))
    return summary


def _average_scores(scores: pd.DataFrame) -> dict[str, Any]:
    interval = compute_mean_interval(scores["r"])
    totals = {"mean_r": interval.pop("mean"), "n_scored": interval.pop("n")}
    # Patches are not pooled over scenes, because each scene is predicted by a different fold.
    means = {key: float(scores[name].mean()) for name, key in _MEAN_KEYS.items() if name in scores}
    return totals | {"n_scenes": len(scores)} | interval | means
