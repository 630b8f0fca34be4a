"""The page of `study enhance`."""

from ventralis.reports import edits
from ventralis.reports.blocks import Page, Section, Table
from ventralis.reports.common import format_list
from ventralis.run import RunDirectory

_ABBREVIATIONS = {"_across_images": ", images", "_across_folds": ", folds", "_sd": " SD", "_": " "}


def build_page(run: RunDirectory) -> Page:
    """Show each edit's effects, and the paper's Table 1."""
    names = [
        f"{name} ({edits.format_settings(settings)})" if settings else name
        for name, settings in run.metrics["edits"].items()
    ]
    procedure = f"After Piskovskyi et al. (2024), each image was edited with {format_list(names)}."
    if (limit := run.metrics["max_change"]) < 1:
        procedure += f" Edits were attenuated to a mean pixel change of at most {limit:.1%}."
    sections = [
        edits.build_effects_section(run),
        edits.build_examples_section(run),
        _build_variability_section(run),
        edits.build_agreement_section(run),
        edits.build_pixels_section(run),
    ]
    title = "Predicted effects of image enhancements"
    methods = [edits.describe_methods(run, procedure)]
    return Page(title, edits.build_headline(run), sections, methods, edits.CITATIONS)


def _build_variability_section(run: RunDirectory) -> Section:
    table = run.read_table("variability.csv", ["model"])
    first_subject = table.groupby("model", sort=False)["subject"].transform("first")
    table = table[(table["subject"] == first_subject) & (table["hemisphere"] != "both")]
    constant = [key for key in ("model", "subject", "hemisphere") if table[key].nunique() == 1]
    hidden = [*constant, "n_images", "n_members", "max_abs_change", *run.provenance.fields]
    table = table.drop(columns=hidden, errors="ignore").dropna(axis=1, how="all")
    for text, abbreviation in _ABBREVIATIONS.items():
        table.columns = table.columns.str.replace(text, abbreviation)
    caption = (
        "SDs of the predicted signal and of its change, per target and then averaged: of all "
        "values, across images, and across an ensemble's members (folds). Then the mean and the "
        "maximum over targets of the absolute change, both averaged over images. "
        "variability.csv has every subject."
    )
    return Section("Variability", [Table(table, caption)])
