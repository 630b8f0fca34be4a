"""The command report."""

from pathlib import Path

from ventralis.commands import create_parser
from ventralis.reports import write_report


def run_report(flags: list[str]) -> None:
    """Write a finished run's report again."""
    parser = create_parser("report")
    parser.add_argument("run", type=Path, help="The run directory of a fit, a test or a study.")
    print(f"The report is {write_report(parser.parse_args(flags).run)}")
