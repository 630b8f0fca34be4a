"""A backbone in a flag or a later config inherits only from the same network."""

import pytest
import yaml

from encoders.backbones import BackboneSpec, Tap, as_backbone_spec
from tests.helpers import run_cli

FIRST = {
    "name": "first",
    "weights": "first.pth",
    "size_px": 64,
    "crop": 0.5,
    "mean": [0, 0, 0],
    "interpolation": "bilinear",
    "taps": [{"layer": "stem", "pool": 7, "band": "early"}],
}
OTHER = BackboneSpec("other")


def parse_settings(capsys, *args):
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*args, "--print_config")
    assert exit_info.value.code == 0
    return yaml.safe_load(capsys.readouterr().out)


def write_config(path, settings):
    path.write_text(yaml.safe_dump(settings))
    return path


def create_spec(**changes):
    return BackboneSpec(**FIRST | changes)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("backbones=[{name: other}, {weights: new}]", [OTHER, create_spec(weights="new")]),
        ("backbones+={name: other}", [create_spec(), create_spec(), OTHER]),
        ("backbones.name=other", [create_spec(), create_spec(name="other")]),
        (
            "backbones=[{name: first, taps: [{layer: head}]}, {taps: [{pool: 2}]}]",
            [create_spec(taps=["head"]), create_spec(taps=[Tap("stem", 2, band="early")])],
        ),
    ],
)
def test_a_list_item_inherits_unless_it_names_another_network(tmp_path, capsys, flag, expected):
    model = {"class_path": "RidgeEncoder", "init_args": {"backbones": [FIRST, dict(FIRST)]}}
    config = write_config(tmp_path / "first.yaml", {"model": model})
    settings = parse_settings(capsys, "fit", "-c", config, "--data.root=.", f"--model.{flag}")
    assert list(map(as_backbone_spec, settings["model"]["init_args"]["backbones"])) == expected


@pytest.mark.slow
@pytest.mark.parametrize("source", ["flag", "file", "config", "field"])
def test_a_single_backbone_inherits_only_in_a_flag_for_one_field(tmp_path, capsys, source):
    model = {"class_path": "TrajectoryEncoder", "init_args": {"backbone": FIRST, "layer": 1}}
    later_model = {"init_args": {"backbone": {"name": "other"}}}
    flags = {
        "flag": ["--model.backbone={name: other}"],
        "file": ["--model.backbone", write_config(tmp_path / "other.yaml", {"name": "other"})],
        "config": ["-c", write_config(tmp_path / "later.yaml", {"model": later_model})],
        "field": ["--model.backbone.name=other"],
    }[source]
    config = write_config(tmp_path / "first.yaml", {"model": model})
    flags += ["--model.alpha=2", "--model.layer=3", "--data.root=."]
    settings = parse_settings(capsys, "fit", "-c", config, *flags)["model"]["init_args"]
    expected = create_spec(name="other") if source == "field" else OTHER
    assert (as_backbone_spec(settings["backbone"]), settings["alpha"]) == (expected, 2)


@pytest.mark.slow
def test_later_configs_and_study_flags_inherit_nothing_from_other_networks(tmp_path, capsys):
    model = {"init_args": {"backbones": [{"name": "other"}] * 2}}
    later = write_config(tmp_path / "later.yaml", {"model": model})
    settings = parse_settings(capsys, "fit", "-c", "fmri/ridge", "-c", later, "--data.root=.")
    assert list(map(as_backbone_spec, settings["model"]["init_args"]["backbones"])) == [OTHER] * 2

    config = write_config(tmp_path / "study.yaml", {"networks": [FIRST]})
    flags = "-c", config, "--data.root=.", "--networks=[{name: other}]"
    assert as_backbone_spec(*parse_settings(capsys, "study", "layers", *flags)["networks"]) == OTHER

    config = write_config(tmp_path / "study.yaml", {"language": FIRST, "ckpt_path": "run"})
    flags = "-c", config, "--data=MeaningDataModule", "--data.root=.", "--language={name: other}"
    settings = parse_settings(capsys, "study", "captions", *flags)
    assert as_backbone_spec(settings["language"]) == OTHER
