"""The rank tests of Zhang et al. 2024. Their samples are units."""

from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from torch import Tensor

from encoders.spikes.feature_sets import SINGLE_STEP_SETS, TIME_AVERAGED_SETS
from ventralis.studies.layers.population import Population
from ventralis.studies.layers.results import VariantResult
from ventralis.studies.significance import concat_with_q_values

# The layers, numbered from 1, that the paper shows over time
EARLY_AND_LATE_LAYERS = (3, 14)
_COLUMNS = ["test", "roi", "measure", "a", "b", "layer", "window_end_ms", "n", "difference", "p"]
Row = dict[str, Any]


def build_test_table(
    population: Population, results: Sequence[VariantResult], measures: list[str]
) -> pd.DataFrame:
    """Build `tests.csv`, with q values over all of its rows."""
    rows = list(_compare_variants(population, results, measures))
    image_only = [result for result in results if not result.variant.preceding]
    for area, units in population.areas.items():
        window_rows = _compare_windows(image_only, units, population.axis.window_end_ms)
        for row in (*window_rows, *_compare_time_steps(image_only, units)):
            rows.append(row | {"roi": area, "measure": "r"})
    return concat_with_q_values([pd.DataFrame(rows, columns=_COLUMNS)])


def _run_wilcoxon(name: str, first: Tensor, second: Tensor) -> Row:
    """Run the signed-rank test on the units that have both (n_units,) scores."""
    differences = (first.double() - second).numpy()
    differences = differences[~np.isnan(differences)]
    row = {"test": f"Wilcoxon, {name}", "n": len(differences)}
    if len(differences) < 2:
        return row
    p = stats.wilcoxon(differences).pvalue if differences.any() else 1.0
    return row | {"difference": differences.mean(), "p": float(p)}


def _compare_variants(
    population: Population, results: Sequence[VariantResult], measures: list[str]
) -> Iterator[Row]:
    """Compare variants that differ in network or feature set, or only in the preceding rates."""
    results = [result for result in results if result.variant.feature_set not in SINGLE_STEP_SETS]
    for pair in combinations(results, 2):
        a, b = (result.variant for result in pair)
        if a.preceding != b.preceding and (a.network, a.feature_set) != (b.network, b.feature_set):
            continue
        for (area, units), measure in product(population.areas.items(), measures):
            row = {"roi": area, "measure": measure, "a": str(a), "b": str(b)}
            best = (result.find_best_layer(units, measure)[1] for result in pair)
            yield row | _run_wilcoxon("best layers", *best)
            selected = (result.selected_scores[area].measures[measure] for result in pair)
            yield row | _run_wilcoxon("layers picked in training", *selected)


def _compare_windows(
    results: Sequence[VariantResult], units: list[int], window_end_ms: Sequence[float]
) -> Iterator[Row]:
    """Compare the networks in each window, at an early and a late layer."""
    results = [result for result in results if result.variant.feature_set in TIME_AVERAGED_SETS]
    for (a, b), layer in product(combinations(results, 2), EARLY_AND_LATE_LAYERS):
        if layer <= min(len(a.layer_scores), len(b.layer_scores)):
            row = {"a": str(a.variant), "b": str(b.variant), "layer": layer}
            for window, end_ms in enumerate(window_end_ms):
                r = (result.layer_scores[layer - 1].window_r[units, window] for result in (a, b))
                yield row | {"window_end_ms": end_ms} | _run_wilcoxon("one window", *r)


def _compare_time_steps(results: Sequence[VariantResult], units: list[int]) -> Iterator[Row]:
    """Compare the four time steps of each spiking network, at each layer."""
    results = [result for result in results if result.variant.feature_set in SINGLE_STEP_SETS]
    for network in dict.fromkeys(result.variant.network for result in results):
        steps = [result.layer_scores for result in results if result.variant.network == network]
        for layer, step_scores in enumerate(zip(*steps, strict=True), 1):
            step_r = (scores.measures["r"][units] for scores in step_scores)
            groups = [r[r.isfinite()].numpy() for r in step_r]
            row: Row = {"test": "Kruskal-Wallis, time steps", "a": f"{network} T1 to T4"}
            row |= {"layer": layer, "n": min(map(len, groups))}
            if row["n"] > 1 and np.ptp(np.concatenate(groups)) > 0:
                row["p"] = float(stats.kruskal(*groups).pvalue)
            yield row
