"""The command's own process skips unused imports, and every library still works in it."""

import json
import subprocess
import sys

import pytest

from tests.helpers import PIXEL_MODEL, REPOSITORY, build_fit_args, write_data

pytestmark = pytest.mark.subprocess

UNUSED_MODULES = {
    "datamodules.simulators",
    "matplotlib.pyplot",
    "nilearn",
    "scipy.optimize",
    "scipy.signal",
    "scipy.spatial",
    "scipy.stats",
    "sklearn",
    "torchmetrics.functional",
    "transformers",
    "ventralis.studies",
    "wandb",
}
FIT_SCRIPT = """
import json, sys
import cli

cli.main()
import open_clip

print(json.dumps(list(sys.modules)))
"""
FIRST_USE_SCRIPT = """
import pickle, sys
from pathlib import Path
from ventralis.commands.startup import import_libraries

import_libraries()
import open_clip, timm, torch, torchmetrics

assert not {"matplotlib", "scipy.signal", "transformers", "wandb"} & sys.modules.keys()
from torchmetrics.regression import MeanSquaredError

metric = pickle.loads(pickle.dumps(MeanSquaredError()))
assert metric(torch.zeros(2), torch.tensor([1.0, 3.0])) == 5
assert metric.plot()[1].lines[0].get_ydata().tolist() == [5]
assert torchmetrics.MeanSquaredError is MeanSquaredError and "Accuracy" in torchmetrics.__all__
assert issubclass(torchmetrics.MeanMetric, torchmetrics.Metric)

timm.utils.update_summary(3, {"loss": 0.5}, {}, "summary.csv")
assert Path("summary.csv").read_text().split()[-1] == "3,0.5"
assert timm.utils.summary.wandb.init

from transformers import BertConfig

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
BertConfig(vocab_size=10, **sizes).save_pretrained("bert")
text = {"hf_model_name": "bert", "hf_model_pretrained": False, "hf_pooler_type": "mean_pooler"}
model = open_clip.CustomTextCLIP(4, {"layers": 1, "width": 64, "image_size": 16}, text)
assert model.encode_text(torch.tensor([[1, 2, 3]])).shape == (1, 4)
from open_clip.hf_model import HFTextEncoder

assert type(model.text) is HFTextEncoder
"""


def run_script(script, directory, *args):
    setup = f"import sys; sys.path.insert(0, {str(REPOSITORY)!r})\n"
    command = [sys.executable, "-c", setup + script, *map(str, args)]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_a_fit_does_not_import_unused_libraries(tmp_path):
    write_data(tmp_path / "data", n_images=25)
    backbone = {"name": "test_resnet", "weights": "untrained", "size_px": 32}
    model = PIXEL_MODEL | {"init_args": {"backbones": [backbone]}}
    args = build_fit_args(tmp_path / "data", tmp_path / "run", model=model)
    modules = set(json.loads(run_script(FIT_SCRIPT, tmp_path, *args).splitlines()[-1]))
    assert {"lightning", "timm", "matplotlib.figure"} <= modules
    assert not UNUSED_MODULES & modules


def test_deferred_libraries_work_on_first_use(tmp_path):
    run_script(FIRST_USE_SCRIPT, tmp_path)
    assert (tmp_path / "bert" / "config.json").is_file()
