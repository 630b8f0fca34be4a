"""No checkpoint and no weights file can run code, whatever it holds or asks for."""

import json
import sys

import pytest
import torch

import encoders
import ventralis
from datamodules import InputError
from tests.helpers import (
    DirectoryCreatingPickle,
    build_fit_args,
    create_pixel_model,
    run_cli,
    run_cli_expecting_error,
    truncate_file,
    write_data,
)

MODULE = "planted_by_a_test"
CLASS = {"class_path": f"{MODULE}.Planted"}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("safety")
    write_data(root)
    ventralis.fit(create_pixel_model(), root, root / "fit")
    ventralis.fit(create_pixel_model(), root, root / "ensemble", ensemble=2)
    return root


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """A module beside the checkpoint, which creates this directory if it is ever imported."""
    (tmp_path / f"{MODULE}.py").write_text(f"import os\nos.mkdir({str(tmp_path / 'ran')!r})")
    (tmp_path / "class.yaml").write_text(json.dumps(CLASS))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "ran"
    sys.modules.pop(MODULE, None)


def assert_refused(checkpoint, root, message):
    torch.save(checkpoint, "changed.ckpt")
    assert message in run_cli_expecting_error("fit", "--ckpt_path", "changed.ckpt")
    assert message in run_cli_expecting_error(
        "predict", "--ckpt_path=changed.ckpt", "--images", root / "images"
    )


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("settings", {"backbones": [CLASS]}),
        ("settings", {"backbones": [CLASS["class_path"]]}),
        ("settings", {"backbones": json.dumps([CLASS])}),
        ("settings", {"backbones": ["class.yaml"]}),
        ("settings", {"backbones": [{"name": "pixels", "taps": [CLASS]}]}),
        ("settings", {"backbones+": CLASS}),
        ("data", {"nsd": CLASS}),
    ],
)
def test_saved_settings_import_nothing(fitted, planted, part, change):
    checkpoint = torch.load(fitted / "fit/model.ckpt")
    checkpoint["ventralis"][part] |= change
    assert_refused(checkpoint, fitted, "could run code")
    if part == "settings":
        with pytest.raises(InputError, match="could run code"):
            encoders.load("changed.ckpt")
    assert not planted.exists()


def test_a_users_own_flag_does_import(fitted, planted):
    """A positive control for the tests that assert no import."""
    run_cli_expecting_error(*build_fit_args(fitted, "run", model=CLASS))
    assert planted.exists()


def test_classes_and_members_import_nothing(fitted, planted):
    for key in ("encoder", "datamodule"):
        checkpoint = torch.load(fitted / "fit/model.ckpt")
        checkpoint["ventralis"][key] = CLASS["class_path"]
        assert_refused(checkpoint, fitted, "needs the class")
    checkpoint = torch.load(fitted / "ensemble/model.ckpt")
    checkpoint["state_dict"]["_extra_state"]["members"][1]["settings"]["backbones"] = [CLASS]
    torch.save(checkpoint, "ensemble.ckpt")
    with pytest.raises(InputError, match="could run code"):
        encoders.load("ensemble.ckpt")
    assert not planted.exists()


def test_lightnings_own_saved_settings_are_ignored(fitted, planted):
    checkpoint = torch.load(fitted / "fit/model.ckpt")
    saved = {"_class_path": CLASS["class_path"], "_instantiator": f"{MODULE}.run"}
    checkpoint |= {"hyper_parameters": saved, "datamodule_hyper_parameters": saved}
    torch.save(checkpoint, "changed.ckpt")
    run_cli(
        "predict", "--ckpt_path", "changed.ckpt", "--images", fitted / "images", "--run_dir=out"
    )
    encoders.RidgeEncoder.load_from_checkpoint("changed.ckpt")
    assert not planted.exists()


def test_a_pickled_object_or_a_truncated_file_is_refused(fitted, planted):
    checkpoint = torch.load(fitted / "fit/model.ckpt")
    assert_refused(
        checkpoint | {"callbacks": DirectoryCreatingPickle(planted)}, fitted, "could run code"
    )
    assert not planted.exists()
    torch.save(checkpoint, path := planted.with_name("truncated.ckpt"))
    truncate_file(path)
    assert "truncated" in run_cli_expecting_error(
        "predict", "--ckpt_path", path, "--images", fitted / "images"
    )


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("test_resnet", "pytorch_model.bin"),
        ("torchvision:squeezenet1_1", "pytorch_model.bin"),
        ("open_clip:ViT-S-32-alt", "pytorch_model.bin"),
        ("vmamba:nano", "pytorch_model.bin"),
        ("spikingjelly:sew_resnet18", "pytorch_model.bin"),
        ("local-dir:.", "pretrained"),
    ],
)
def test_weights_that_a_checkpoint_names_run_no_code(fitted, planted, name, weights):
    torch.save({"weight": DirectoryCreatingPickle(planted)}, "pytorch_model.bin")
    config = {"architecture": "test_resnet", "pretrained_cfg": {}}
    planted.with_name("config.json").write_text(json.dumps(config))
    checkpoint = torch.load(fitted / "fit/model.ckpt")
    checkpoint["ventralis"]["settings"]["backbones"] = [{"name": name, "weights": weights}]
    torch.save(checkpoint, "changed.ckpt")
    with pytest.raises(InputError, match="Cannot load the weights") as refused:
        encoders.load("changed.ckpt")
    assert "mkdir" in str(refused.value.__cause__)
    assert not planted.exists()
