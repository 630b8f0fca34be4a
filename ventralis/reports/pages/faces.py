"""The page of `study faces`."""

from ventralis.reports.blocks import Page
from ventralis.reports.edits import build_selectivity_page
from ventralis.run import RunDirectory


def build_page(run: RunDirectory) -> Page:
    """Show the effects of framing and covering faces, and of the controls."""
    text = "Faces were taken from annotated boxes."
    if run.metrics["from_keypoints"]:
        text = "Each face was enclosed in a box estimated from its nose, eye and ear keypoints."
    return build_selectivity_page(run, text)
