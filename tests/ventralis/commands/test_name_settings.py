"""Names that YAML would read as numbers or booleans stay as they were typed."""

import json

import pytest
import yaml

from tests.helpers import (
    build_fit_args,
    read_scores,
    run_cli,
    run_fit_command,
    save_data,
    write_data,
)

NAMES = ["01", "1e3", "no", "010", "1", "1.10", "08"]
NAME_LIST = f"[{', '.join(NAMES)}]"


def read_printed_config(capsys, *args):
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*args, "--print_config")
    assert exit_info.value.code == 0
    return yaml.load(capsys.readouterr().out, yaml.BaseLoader)


def test_a_numbered_subject_is_fitted_alone(tmp_path):
    trials, responses = write_data(tmp_path)
    save_data(tmp_path, trials.assign(subject=["01", "1e3"] * 60), responses)
    run_fit_command(tmp_path, tmp_path / "first", "--data.subjects", "[01]", "--report=false")
    assert list(json.loads((tmp_path / "first/metrics.json").read_text())["by_subject"]) == ["01"]
    run_cli("fit", "-c", tmp_path / "first/config.yaml", "--run_dir", tmp_path / "second")
    assert read_scores(tmp_path / "second").equals(read_scores(tmp_path / "first"))


@pytest.mark.parametrize("source", ["flag", "nested", "file"])
def test_names_keep_their_text(tmp_path, capsys, source):
    data = f"{{class_path: ResponseDataModule, init_args: {{subjects: {NAME_LIST}, seed: 010}}}}"
    (tmp_path / "names.yaml").write_text(f"data: {data}")
    args = {
        "flag": [f"--data.subjects={NAME_LIST}", "--data.seed=8"],
        "nested": ["--data", data],
        "file": ["-c", tmp_path / "names.yaml"],
    }[source]
    settings = read_printed_config(capsys, *build_fit_args(tmp_path, "run"), *args)["data"][
        "init_args"
    ]
    assert (settings["subjects"], settings["seed"]) == (NAMES, "8")


def test_names_keep_their_text_in_a_study(capsys):
    args = ["--ckpt_path=run", "--images=images", "--categories", NAME_LIST]
    config = read_printed_config(capsys, "study", "words", *args, "--lettering.words", NAME_LIST)
    assert config["categories"] == config["lettering"]["words"] == NAMES
