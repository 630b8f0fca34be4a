"""The sections and methods text that the pages of the edit studies share."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd
from PIL import Image

from ventralis.reports import citations, forest
from ventralis.reports.blocks import Block, Page, Plot, Section, Table, Text, format_value
from ventralis.reports.common import describe_backbones, format_list
from ventralis.reports.style import PAGE_WIDTH_IN, create_figure, truncate_label
from ventralis.run import RunDirectory
from ventralis.studies.edits import tables
from ventralis.studies.edits.examples import EXAMPLES_FILE

CITATIONS = citations.PISKOVSKYI, citations.FALSE_DISCOVERY_RATE
_EFFECT_COLUMNS = ["edit", "roi", "mean_change", "ci_low", "ci_high", "d", "p", "q", "heldout_r"]
_CONTROLLED_STUDIES = ("faces", "words")
_plot_changes = partial(
    forest.plot_forest,
    axis_label="Predicted change, in the responses' units",
    value="mean_change",
    accuracy="heldout_r",
)


def build_effects_section(run: RunDirectory, qualifier: str = "") -> Section:
    """Plot the effects per ROI, and per hemisphere and subject if there are several."""
    effects, pooled = run.read_table("effects.csv"), _read_pooled_rows(run)
    notice = f"These changes are predicted by a model{qualifier}. None was measured in a viewer."
    warnings = notice, *tables.describe_poor_rois(pooled)
    blocks: list[Block] = [Text(text, warning=True) for text in warnings]
    rows, series, noun = pooled.assign(panel=pooled["edit"]), None, "effects"
    if run.metrics["study"] in _CONTROLLED_STUDIES:
        series, noun = "kind", "effects that exceed their controls"
        rows["panel"] = rows["edit"].str.removesuffix(tables.CONTROL_SUFFIX)
        rows[series] = (rows["panel"] == rows["edit"]).map({True: "edit", False: "control"})
    caption = "Edited minus unedited, averaged over each ROI and then over images."
    blocks.append(_plot_changes("effects", rows, caption, panels="panel", series=series))
    for key, rows in forest.iter_unpooled_rows(effects):
        caption = f"The same for each {key}."
        blocks.append(_plot_changes(f"effects_by_{key}", rows, caption, panels="edit", series=key))
    clear_effects = _read_clear_effects(run).sort_values("p", kind="stable")[_EFFECT_COLUMNS]
    table = Table(clear_effects, f"The clearest {noun}. effects.csv has all effects.", 15)
    blocks.append(table if len(clear_effects) else Text(f"There are no clear {noun}."))
    return Section("Predicted effects", blocks)


def build_examples_section(run: RunDirectory) -> Section:
    """Show the study's contact sheet with column titles."""
    if not run.has_file(EXAMPLES_FILE):
        return Section("The edits", [])
    titles = ["original", *run.metrics["examples"]]
    with Image.open(run.path / EXAMPLES_FILE, formats=["PNG"]) as sheet:
        width_in = min(PAGE_WIDTH_IN, 2.0 * len(titles))
        figure, axes = create_figure(1, 1, 0.3 + width_in * sheet.height / sheet.width, width_in)
        axes[0, 0].imshow(sheet, extent=(0, len(titles), 0, 1), aspect="auto")
    axes[0, 0].set_axis_off()
    for column, title in enumerate(titles):
        axes[0, 0].text(column + 0.5, 1.01, truncate_label(title), ha="center", va="bottom")
    caption = "The first images. Check that the edits are in the intended locations."
    return Section("The edits", [Plot("examples", figure, pd.DataFrame({"edit": titles}), caption)])


def build_pixels_section(run: RunDirectory) -> Section:
    """Plot the absolute predicted change against the number of altered pixels."""
    rows = run.read_table("changes.csv")[["image", "edit", "altered_pixels", "mean_abs_change"]]
    figure, ((axis,),) = create_figure(height_in=3.4)
    for _, points in rows.groupby("edit", sort=False):
        x, y = points["altered_pixels"], points["mean_abs_change"]
        axis.scatter(x, y, 8, alpha=0.6, rasterized=True)
    axis.set(xlabel="Altered pixels", ylabel="Mean absolute predicted change")
    if (rows["altered_pixels"] > 0).all():
        axis.set_xscale("log")
        axis.xaxis.set_major_formatter("{x:,.0f}")
        axis.xaxis.set_minor_formatter("")
    labels = [truncate_label(label) for label in rows["edit"].unique()]
    figure.legend(list(axis.collections), labels, loc="outside right upper")
    caption = "A dot per image and edit. pixels.csv has the rank correlation for each ROI."
    return Section("Change against altered pixels", [Plot("pixels", figure, rows, caption)])


def build_agreement_section(run: RunDirectory) -> Section:
    """Tabulate the agreement between checkpoints or ensemble members."""
    if not run.has_file("agreement.csv"):
        return Section("Agreement between models", [])
    columns = ["r_across_rois", "r_across_images", "same_sign"]
    means = run.read_table("agreement.csv").groupby("edit", sort=False)[columns].mean()
    caption = (
        "Means over the pairs in agreement.csv: the correlation of the ROIs' mean changes, the "
        "correlation of the images' changes within an ROI, and the fraction of ROIs whose changes "
        "have the same sign."
    )
    return Section("Agreement between models", [Table(means.reset_index(), caption)])


def build_headline(run: RunDirectory) -> dict[str, str]:
    """Return the numbers of images, ROIs and clear effects, by label."""
    pooled = _read_pooled_rows(run)
    title, effect_count = "Effects with q < 0.05", len(pooled)
    if run.metrics["study"] in _CONTROLLED_STUDIES:
        title = "Effects that exceed their controls, q < 0.05"
        effect_count = int((~pooled["edit"].str.endswith(tables.CONTROL_SUFFIX)).sum())
    if tables.describe_poor_rois(pooled):
        title += f", held-out r from {tables.MIN_HELDOUT_R}"
    return {
        "Images": format_value(run.metrics["n_images"]),
        "ROIs": format_value(pooled["roi"].nunique()),
        title: f"{len(_read_clear_effects(run)):,} of {effect_count:,}",
    }


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format settings like 'colour red, opacity 0.4'."""
    return ", ".join(f"{name} {value}" for name, value in settings.items())


def describe_methods(run: RunDirectory, procedure: str) -> str:
    """Return the methods paragraph: the models, the study's `procedure`, and the statistics."""
    model = run.metrics["model"]
    checkpoints = [
        f"an ensemble of {entry['members']} models"
        if entry["members"] > 1
        else f"a {entry['encoder']}"
        for entry in model["checkpoints"]
    ]
    return (
        f"{'Responses in the mean window' if model['has_time_axis'] else 'Responses'} to "
        f"{run.metrics['n_images']:,} images, {run.metrics['n_trained_on']:,} of which were among "
        f"the training images, were predicted by {format_list(checkpoints)}, using "
        f"{describe_backbones(run)}. {procedure} Each image's predicted change, edited minus "
        "unedited, was averaged over models and over the targets of each ROI. Changes were tested "
        "against zero with paired two-sided t-tests across images, with 95% intervals and Cohen's "
        "d for paired data. The false discovery rate was controlled over all edits, ROIs, subjects "
        "and hemispheres (Benjamini and Hochberg, 1995). The intervals reflect the choice of "
        "images, and not the error of the models."
    )


def build_selectivity_page(run: RunDirectory, localization: str) -> Page:
    """Build the page of `faces` or `words`. `localization` describes how the boxes were made."""
    study, frame = run.metrics["study"], run.metrics["edits"]["box"]
    caption = "Each edit minus its control, in the images that have both."
    contrasts = _read_pooled_rows(run, "contrasts.csv")
    plot = _plot_changes("contrasts", contrasts, caption, panels="edit")
    procedure = (
        f"{localization} After Piskovskyi et al. (2024), {study} were framed ({frame['colour']}, "
        f"{frame['width']:.1%} of the image's shorter side wide) or covered with uniform gray. As "
        "controls, the same edits were made at the same size elsewhere in each image, as nearly "
        "as possible at the same distance from its center."
    )
    sections = [
        build_effects_section(run),
        Section("Beyond the controls", [plot]),
        build_examples_section(run),
        build_pixels_section(run),
        build_agreement_section(run),
    ]
    title = f"Predicted effects of editing {study}"
    return Page(title, build_headline(run), sections, [describe_methods(run, procedure)], CITATIONS)


def _read_pooled_rows(run: RunDirectory, name: str = "effects.csv") -> pd.DataFrame:
    return forest.select_pooled_rows(run.read_table(name), "subject", "hemisphere")


def _read_clear_effects(run: RunDirectory) -> pd.DataFrame:
    pooled, is_controlled = _read_pooled_rows(run), run.metrics["study"] in _CONTROLLED_STUDIES
    contrasts = run.read_table("contrasts.csv") if is_controlled else None
    return pooled[tables.mark_clear_effects(pooled, contrasts)]
