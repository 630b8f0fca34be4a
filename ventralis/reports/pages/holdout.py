"""The page of `study holdout`."""

from ventralis.reports.blocks import Block, Page, Section, Table, format_value
from ventralis.reports.common import describe_backbones, format_list
from ventralis.reports.edits import CITATIONS
from ventralis.reports.forest import plot_forest, select_pooled_rows
from ventralis.reports.style import truncate_label
from ventralis.run import RunDirectory

_MEASURES = {"mae": "mean absolute error", "r": "r"}
_MAX_HEADLINES = 4


def build_page(run: RunDirectory) -> Page:
    """Show the paper's Table 2, and the tests of unseen against seen."""
    scores, differences = run.read_table("holdout.csv"), run.read_table("differences.csv")
    table = select_pooled_rows(scores, "roi", "subject").dropna(axis=1, how="all")
    hidden = ["roi", "subject", "n_targets", *run.provenance.fields]
    hidden += ["hemisphere"] if table["hemisphere"].nunique() == 1 else []
    table = table.drop(columns=hidden, errors="ignore")
    table.columns = table.columns.str.replace("_", " ")
    plots: list[Block] = []
    for measure, name in _MEASURES.items():
        rows = differences[differences["measure"] == measure]
        rows = select_pooled_rows(rows, "subject", "hemisphere")
        caption = f"The effect of holding out a category on {name}."
        plots.append(plot_forest(measure, rows, caption, f"Unseen minus seen: {name}", "category"))
    pooled = scores.drop_duplicates(["category", "condition"])
    r = pooled.groupby("category", sort=False)["r"].agg(list).head(_MAX_HEADLINES)
    headline = {
        f"{truncate_label(category)}: r unseen / seen": " / ".join(map(format_value, values))
        for category, values in r.items()
    }
    caption = (
        "Means over targets on the category's test images. Unseen: trained without the category. "
        "Seen: trained on equally many images, which include the rest of the category."
    )
    sections = [Section("Scores", [Table(table, caption)]), Section("Unseen against seen", plots)]
    return Page("Held-out categories", headline, sections, [_describe_methods(run)], CITATIONS)


def _describe_methods(run: RunDirectory) -> str:
    categories = [
        f"{row['category']} ({row['n_category']:,} images; {row['n_test']:,} test and "
        f"{row['n_train']:,} training images)"
        for row in run.read_table("holdout.csv").drop_duplicates("category").to_dict("records")
    ]
    fold_text = (
        f"SDs of the predictions come from {run.metrics['folds']} further fits per condition, on "
        "disjoint subsets of the training images. "
    )
    return (
        f"After Piskovskyi et al. (2024), a {run.metrics['model']['encoder']} on "
        f"{describe_backbones(run)} was fitted twice for each of {format_list(categories)}: "
        "without any image of the category, and without only its test images and enough others to "
        "keep each subject's training set the same size. Both were scored on the test images by "
        f"mean absolute error and Pearson r per target. {fold_text * bool(run.metrics['folds'])}"
        "Errors were compared with paired t-tests across test images, and r with a paired "
        "bootstrap. The false discovery rate was controlled over all tests (Benjamini and "
        "Hochberg, 1995). The intervals reflect the choice of test images, not of training images."
    )
