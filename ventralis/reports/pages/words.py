"""The page of `study words`."""

from ventralis.reports.blocks import Page
from ventralis.reports.edits import build_selectivity_page
from ventralis.run import RunDirectory


def build_page(run: RunDirectory) -> Page:
    """Show the effects of drawing, framing and covering words, and of the controls."""
    text = "Words were taken from annotated boxes."
    if lettering := run.metrics["edits"].get("draw"):
        text = (
            f"One of {len(lettering['words'])} words was drawn into each image, in white with a "
            f"black outline, at a font size of up to {lettering['size']:.0%} of the image's "
            "shorter side; its control was the same word cut into small tiles and shuffled. The "
            "other edits were compared with the image that contained the word."
        )
    return build_selectivity_page(run, text)
