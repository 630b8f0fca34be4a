"""Ventralis predicts what an image does to a viewer."""

# Heavy imports are inside the functions, so that --help answers at once.
import argparse
import io
import pkgutil
import sys

# By name: the function in this package that takes the command's flags, and its summary.
COMMANDS = {
    "fit": ("lightning:run_fit", "Fit a model, and score it on held-out images."),
    "validate": ("lightning:run_validate", "Score a checkpoint on the images marked val."),
    "test": ("lightning:run_test", "Score a checkpoint on images that it was not trained on."),
    "predict": ("lightning:run_predict", "Predict responses or meaning maps for new images."),
    "features": ("features:run_features", "Export a network's features of some images."),
    "study": ("study:run_study", "Run an experiment on fitted models or on data."),
    "compare": ("study:run_compare", "Test whether one run predicts better than another."),
    "report": ("report:run_report", "Write a finished run's report.html and figures again."),
    "blend": ("blend:run_blend", "Mix finished runs per target into one model."),
    "submit": ("submit:run_submit", "Write the Algonauts 2023 submission zip."),
    "simulate": ("simulate:run_simulate", "Write simulated data with a planted signal."),
    "demo": ("demo:run_demo", "Fit, score and predict on simulated or real data."),
    "cache": ("cache:run_cache", "Show the cache's location and size, or clear it."),
}


def main(args: list[str] | None = None) -> None:
    """Run a command. Bad input ends in one message and a non-zero exit status."""
    is_own_process, args = args is None, sys.argv[1:] if args is None else args
    command = _parse_command(args)
    from ventralis.commands.processes import watch_rank_zero
    from ventralis.commands.startup import import_libraries

    watch_rank_zero()
    if is_own_process:
        import_libraries()
    from jsonargparse import ArgumentError
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    from datamodules.errors import InputError
    from ventralis.commands.usage import explain_parser_error, format_flags
    from ventralis.trainers import silence_lightning_hints

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal's encoding may lack a character.
    try:
        with silence_lightning_hints():
            pkgutil.resolve_name(f"{__name__}.{COMMANDS[command][0]}")(args[1:])
    except ArgumentError as error:
        typed_command = " ".join(args[: 2 if command == "study" else 1])
        sys.exit(f"Error: {format_flags(explain_parser_error(error, typed_command))}")
    except (InputError, OSError) as error:
        sys.exit(f"Error: {format_flags(str(error))}")
    except SIGTERMException:  # Lightning would exit with 0, as if the run had finished.
        sys.exit("Stopped by SIGTERM. To resume, run the command again with the same --run_dir.")


def create_parser(command: str) -> argparse.ArgumentParser:
    """Return a parser without arguments that has the command's name and summary."""
    return argparse.ArgumentParser(prog=command, description=COMMANDS[command][1])


def _parse_command(args: list[str]) -> str:
    parser = argparse.ArgumentParser(
        prog="ventralis",
        description=__doc__,
        epilog="Each command has its own --help. The first four are LightningCLI's.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return str(parser.parse_args(args[:1] or ["--help"]).command)
