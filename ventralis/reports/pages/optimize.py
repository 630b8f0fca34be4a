"""The page of `study optimize`."""

from ventralis.reports import edits
from ventralis.reports.blocks import Block, Page, Plot, Section, Table, Text, format_value
from ventralis.reports.style import create_figure, truncate_label
from ventralis.run import RunDirectory
from ventralis.studies.significance import orient_change

_GAIN_COLUMNS = ["edit", "images", "models", "gain", "ci_low", "ci_high", "q", "d", "heldout_r"]


def build_page(run: RunDirectory) -> Page:
    """Show the held-out gain, the trials, and the best edit's effects on all ROIs."""
    metrics, images, models = run.metrics, run.metrics["images"], run.metrics["models"]
    goal = f"{metrics['direction']} in {metrics['roi']}"
    caption = (
        f"The gain of the best and the starting settings: positive for a predicted {goal}, "
        "negative for the opposite. Gains on the search images are biased upward by selection, so "
        "they are not tested."
    )
    blocks: list[Block] = [
        Text(f"Best {metrics['edit']}: {edits.format_settings(metrics['best'])}."),
        Table(run.read_table("gains.csv")[_GAIN_COLUMNS], caption),
    ]
    heldout = f"{len(images['unseen']):,} images"
    if "unseen" in models:
        heldout += f" and the {len(models['unseen'])} models"
    else:
        text = "There is one model, so the gain may be specific to it. Use an ensemble, or several."
        blocks.append(Text(text, warning=True))
    procedure = (
        f"The settings of the edit {metrics['edit']} ({edits.format_settings(metrics['search'])}) "
        f"were searched in {metrics['n_trials']} trials for the greatest predicted {goal}, first "
        "with a Latin hypercube and then near the best trial. Each edit was attenuated to a mean "
        f"pixel change of at most {metrics['max_change']:.1%}. The search used "
        f"{len(images['search']):,} images and {len(models['search'])} of the models. Its gain is "
        f"reported for the {heldout} that took no part in it."
    )
    change = orient_change(metrics, "gain", metrics["direction"])
    gain_label = f"Predicted {change['direction']} in {truncate_label(metrics['roi'])}, unseen"
    headline = {
        gain_label: format_value(change["gain"]),
        "95% interval": f"{format_value(change['ci_low'])} to {format_value(change['ci_high'])}",
        "Held-out r of the ROI": format_value(metrics["heldout_r"]),
    }
    sections = [
        Section("The gain", blocks),
        edits.build_examples_section(run),
        Section("The search", [_plot_trials(run, goal)]),
        edits.build_effects_section(run, ", for images that were held out from the search"),
    ]
    title = "Search for the edit with the greatest predicted effect"
    methods = [edits.describe_methods(run, procedure)]
    return Page(title, headline, sections, methods, edits.CITATIONS)


def _plot_trials(run: RunDirectory, goal: str) -> Plot:
    trials, names = run.read_table("trials.csv"), list(run.metrics["search"])
    figure, axes = create_figure(1, len(names), sharey=True)
    for axis, name in zip(axes[0], names, strict=True):
        values = trials[f"settings.{name}"]
        if values.dtype.kind not in "iuf":
            values = values.map(truncate_label)
            axis.tick_params("x", rotation=45)
        axis.scatter(values, trials["gain"], 16)
        axis.scatter(values[trials["is_best"]], trials["gain"][trials["is_best"]], 50)
        axis.set_xlabel(truncate_label(name))
    axes[0, 0].set_ylabel(f"Gain (above 0: {truncate_label(goal)})")
    return Plot("trials", figure, trials, "Each trial on the search images; the best is larger.")
