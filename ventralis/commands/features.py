"""The command features."""

import re
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser

from callbacks.provenance import derive_provenance
from datamodules import InputError
from datamodules.image_inputs import load_stimuli
from datamodules.io.feature_files import write_feature_file
from encoders.backbones import Precision, as_backbone_spec
from ventralis.commands import COMMANDS, console
from ventralis.config import load_config
from ventralis.extraction import extract_features
from ventralis.name_settings import PARSER_MODE
from ventralis.run import RunDirectory, create_run_path, files


def run_features(flags: list[str]) -> None:
    """Write `features/NETWORK_LAYER.npz` for each tap, in the format of a data directory."""
    options = _create_parser().parse_args(flags)
    if (options.backbone is None) == (options.config is None):
        raise InputError("Give either --backbone or -c.")
    if options.config is None:
        specs = [as_backbone_spec(options.backbone)]
    else:
        specs = load_config(options.config).model.pipeline.specs
    run = RunDirectory(options.run_dir or create_run_path("features"))
    run.check_writable("features")
    stimuli, arrays = load_stimuli(options.images), {}
    for index, spec in enumerate(specs):
        prefix = "UNTRAINED_" * (spec.weights == "untrained") + spec.name
        for layer, values in extract_features(stimuli, spec, options.precision).items():
            name = re.sub(r"[^\w.-]", "_", f"{prefix}_{layer}")
            arrays[f"{name}_{index}" if name in arrays else name] = values
    settings = [spec.to_settings() for spec in specs]
    config = {"images": str(options.images.resolve()), "precision": options.precision}
    with run.lock("features"):
        run.write_config(yaml.safe_dump(config | {"backbones": settings}, sort_keys=False))
        (run.path / files.FEATURES).mkdir(exist_ok=True)
        for name, values in arrays.items():
            path = run.path / files.FEATURES / f"{name}.npz"
            write_feature_file(path, [stimulus.name for stimulus in stimuli], values)
            print(f"{path}: {values.shape}")
    console.print_untrained(derive_provenance({"model": {"backbones": settings}}))


def _create_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="features",
        description=COMMANDS["features"][1],
        exit_on_error=False,
        parser_mode=PARSER_MODE,
    )
    parser.add_argument("--images", type=Path, required=True, help="A directory of images.")
    parser.add_argument(
        "--backbone",
        type=dict[str, Any] | str | None,
        help="A network's name, or its settings: '{name: resnet18, taps: [layer3]}'.",
    )
    parser.add_argument("-c", "--config", type=str | None, help="Use this config's backbones.")
    parser.add_argument("--precision", type=Precision, default="auto")
    parser.add_argument("--run_dir", type=Path | None, help="By default a new one in runs/.")
    return parser
