"""Text that the reports of all tasks and studies share."""

from typing import Any

import pandas as pd

from datamodules.errors import format_truncated_list
from encoders.backbones.networks import PIXELS
from encoders.backbones.spec import MODULE, PRETRAINED, UNTRAINED
from ventralis.reports.blocks import Section, Table, Text
from ventralis.run import RunDirectory, files

_WEIGHT_SOURCES = {
    PRETRAINED: "pretrained weights",
    UNTRAINED: "untrained weights",
    MODULE: "a network and weights supplied by the user",
}
_REASONS = {
    "missing": "never measured",
    "constant": "the measured values are constant",
    "constant_prediction": "the predictions are constant",
    "marked_train": "marked as training images",
    "marked_val": "marked as validation images",
    "marked_test": "marked as test images",
    "trained_on": "the model was trained on them",
}


def describe_backbones(run: RunDirectory) -> str:
    """Name the model's networks and feature arrays, as a phrase for a methods paragraph."""
    sources = list(dict.fromkeys(map(_describe_backbone, run.backbones)))
    if arrays := get_array_names(run):
        names = format_list([f"'{name}'" for name in arrays])
        sources.append(f"the user's feature array{'s' * (len(arrays) > 1)} {names}")
    return format_list(sources)


def get_array_names(run: RunDirectory) -> list[str]:
    """Return the names of the model's bands that came with the data as arrays."""
    return list(run.metrics.get("model", {}).get("arrays", ()))


def format_list(items: list[str]) -> str:
    """Join items as 'a, b and c'."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def build_left_out_section(run: RunDirectory) -> Section:
    """Tabulate everything that the run did not use, by reason."""
    left_out = dict(run.metrics.get("left_out") or {})
    # `image_names` lists the items that `images` counts.
    name_keys = [key for key in left_out if "_names" in key]
    names = {key.replace("_names", "s"): left_out.pop(key) for key in name_keys}
    if left_out.get("targets") and run.has_file(files.SCORES):
        scores = run.read_table(files.SCORES).reindex(columns=["target", "left_out"])
        names["targets"] = scores.groupby("left_out")["target"].agg(list).to_dict()
    rows = []
    for item_type, reasons in left_out.items():
        for reason, items in (reasons if isinstance(reasons, dict) else {"": reasons}).items():
            is_count = isinstance(items, int)
            if count := items if is_count else len(items):
                examples = names.get(item_type, {}).get(reason, ()) if is_count else items
                text = _REASONS.get(reason, reason.replace("_", " "))
                rows.append(
                    [item_type.replace("_", " "), count, text, format_truncated_list(examples)]
                )
    table = Table(pd.DataFrame(rows, columns=["What", "Count", "Why", "Which"]))
    return Section("What was left out", [table if rows else Text("Nothing was left out.")])


def _describe_backbone(backbone: dict[str, Any]) -> str:
    if backbone["name"] == PIXELS:
        return "the images' own pixels"
    if backbone["weights"] == "none":
        return f"the feature source '{backbone['name']}'"
    source = _WEIGHT_SOURCES.get(backbone["weights"], "weights from a file")
    training = "trained further" if backbone.get("trained") else "frozen"
    return f"{backbone['name']} ({source}, {training}, {backbone['precision']})"
