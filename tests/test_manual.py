"""The manual's commands and Python blocks run as written, and its links and signatures hold."""

import ast
import dataclasses
import inspect
import json
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from importlib import import_module
from unittest.mock import patch

import nibabel
import numpy as np
import pandas as pd
import pytest
import yaml

import ventralis
from datamodules.readers import READERS
from datamodules.simulators.tuning import save_scenes
from encoders import ReadoutEncoder
from encoders.features import FEATURE_SOURCES
from encoders.readouts import READOUTS
from tests.helpers import REPOSITORY, read_metrics, run_cli, write_data, write_images
from ventralis import config
from ventralis.commands import COMMANDS

DOCS = REPOSITORY / "docs"
README = REPOSITORY / "README.md"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
# By task: the simulator that replaces the user's data, and the config of a placeholder run.
TASKS = {
    "fmri": ("table", "fmri/ridge"),
    "spikes": ("spikes-table", "spikes/ridge"),
    "meaning": ("meaning", "meaning/dense"),
}
IMAGE_COUNTS = {"fmri": 60, "spikes": 30, "meaning": 20}
# Commands with these fragments need other hardware, an account or minutes, and have other tests.
SKIPPED_FRAGMENTS = ("hardware/", "loggers/", "--trainer.devices", "demo")
SHORTENING_FLAGS = {
    "holdout": ["--folds=0"],
    "layers": [
        "--networks=[{name: 'spikingjelly:sew_resnet18', weights: untrained, size_px: 32}]",
        "--preceding=[]",
    ],
}
REPORTING_COMMANDS = ("fit", "validate", "test", "study", "compare", "blend")
PUBLIC_PACKAGES = ("ventralis", "datamodules", "encoders", "callbacks", "numerics")
# Public names that those packages' `__all__` does not list
OTHER_PUBLIC_NAMES = (
    "ventralis.config.load_config",
    "ventralis.reports.write_report",
    "datamodules.edits.Edit",
    "datamodules.meaning.FixationSettings",
    "datamodules.meaning.RatingSettings",
    "datamodules.readers.array_settings.ArraySettings",
    "datamodules.readers.nsd.NsdSettings",
    "datamodules.spikes.NwbSettings",
    "datamodules.spikes.TrialColumns",
    "datamodules.spikes.Windows",
    "encoders.Encoder.predict",
    "encoders.MeaningEncoder.get_weights",
    "encoders.MeaningEncoder.predict",
    "encoders.Model.load_from_checkpoint",
    "encoders.RidgeEncoder.get_weights",
)


def read_code_blocks(page):
    """Return the (language, code) of each sh and Python block."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def parse_commands(code):
    """Yield the arguments of each Ventralis command in an sh block."""
    for line in code.replace("\\\n", " ").splitlines():
        if match := re.match(r"(?:python cli\.py|ventralis) (.*)", line):
            yield shlex.split(match[1], comments=True)


def shrink_config(content):
    """Return the same model on a 32 px backbone, with one epoch."""
    settings = content.get("model", {}).get("init_args", {})
    for backbone in settings.get("backbones") or [settings.get("backbone", {})]:
        backbone |= {"size_px": 32, "pad_px": 0}
        if "feature_set" not in settings:  # A TrajectoryEncoder needs a ResNet's layers.
            bands = dict.fromkeys(tap.get("band") for tap in backbone.get("taps", [{}]))
            pool = "none" if settings.get("dense") else 4
            taps = [{"layer": "output", "pool": pool, "band": band} for band in bands]
            backbone |= {"name": "pixels", "taps": taps}
    if "phases" in settings:
        settings["phases"] = [{"epochs": 1, "batch_size": 16, "lr": 0.001}]
    return content


@pytest.fixture(scope="module")
def small_config_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("configs")
    for source in config.CONFIG_DIRECTORY.glob("*/*.yaml"):
        destination = directory / source.relative_to(config.CONFIG_DIRECTORY)
        destination.parent.mkdir(exist_ok=True)
        destination.write_text(json.dumps(shrink_config(yaml.safe_load(source.read_text()))))
    return directory


@pytest.fixture
def working_directory(tmp_path, monkeypatch, small_config_directory, empty_cache):
    """An empty current directory, with small configs. Environment changes are undone."""
    monkeypatch.setattr(config, "CONFIG_DIRECTORY", small_config_directory)
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ):  # `seed_everything` sets PL_GLOBAL_SEED.
        yield tmp_path


def write_betas(directory):
    """Write the input files of docs/fmri.md."""
    trials, responses = write_data(directory / "source", n_targets=6)
    root = directory / "MY_STUDY"
    shutil.copytree(directory / "source/images", root / "stimuli")
    labels = np.array([1, 0, 2, 3, 3, 0, 1, 2], np.uint8).reshape(2, 2, 2)
    volumes = {"mask": labels.clip(max=1), "rois_dseg": labels}
    for session, events in trials.rename(columns={"image": "stim_file"}).groupby(trials.index % 2):
        stem = f"sub-01_ses-{session + 1}_task-images"
        events.to_csv(root / f"{stem}_events.tsv", sep="\t", index=False)
        volumes[f"{stem}_betas"] = np.zeros((*labels.shape, len(events)), np.float32)
        volumes[f"{stem}_betas"][labels > 0] = responses[events.index].T + 9 * session
    for name, values in volumes.items():
        nibabel.Nifti1Image(values, np.eye(4)).to_filename(root / f"{name}.nii.gz")
    (root / "rois_dseg.tsv").write_text("index\tname\n1\tV1\n2\tV4\n3\tFFA\n")


def write_annotations(path, image_names):
    """Write COCO annotations of one person per image, with a nose and two eyes."""
    person = {"bbox": [2, 2, 4, 4], "keypoints": [4, 4, 2, 4.5, 3.5, 2, 3.5, 3.5, 2] + [0] * 42}
    images = [{"id": index, "file_name": name} for index, name in enumerate(image_names)]
    objects = [person | {"image_id": image["id"]} for image in images]
    path.write_text(json.dumps({"images": images, "annotations": objects}))


@cache
def simulate_data(task, parent_directory):
    """Return a data directory that all pages share."""
    root, image_count = parent_directory / f"manual_{task}_data", IMAGE_COUNTS[task]
    sizes = f"--images={image_count}", "--targets=9", "--subjects=1"
    run_cli("simulate", TASKS[task][0], root, *sizes)
    if task == "fmri":
        names = sorted(path.name for path in (root / "images").iterdir())
        objects = np.resize(["cat", "dog", "", "", ""], len(names))
        pd.DataFrame({"image": names, "objects": objects}).to_csv(root / "images.csv", index=False)
    return root


class PageRunner:
    """Runs a page's blocks in the current directory, and creates what its placeholders name.

    Attributes:
        namespace: The variables of the page's Python blocks.
        writes_reports: Whether the commands write reports, which take most of their time.
    """

    def __init__(self, page, directory, writes_reports=False):
        self.page, self.directory, self.writes_reports = page, directory, writes_reports
        self.task = page.stem if page.stem in TASKS else "fmri"
        rng = np.random.default_rng(0)
        array_names = ("features", "responses", "new_features")
        self.namespace = {name: rng.random((20, 3)) for name in array_names}
        image_names, _ = write_images(directory / "NEW_IMAGES", 4, seed=5)
        write_annotations(directory / "COCO.json", image_names)
        if self.task == "meaning":  # Its scenes must be larger than a patch.
            scenes = {name: index for index, name in enumerate(image_names)}
            save_scenes(directory / "NEW_IMAGES", scenes, seed=5)
        write_images(directory / "EDITED_IMAGES", 4, seed=6)
        write_betas(directory)

    def run_blocks(self):
        for language, code in read_code_blocks(self.page):
            if language == "python":
                self._run_python(code)
            for args in parse_commands(code) if language == "sh" else ():
                self._run_command(args)
        assert not list(self.directory.rglob("UNFINISHED.txt"))
        return self.namespace

    def _run_python(self, code):
        for run_name in re.findall(r'load\("(RUN|runs/\w+)"', code):
            if f'run_dir="{run_name}"' not in code:
                self._ensure_run(run_name)
        exec(code, self.namespace)

    def _run_command(self, args):
        line = " ".join(args)
        if any(fragment in line for fragment in SKIPPED_FRAGMENTS):
            return
        task = next((task for task in TASKS if f"{task}/" in line), self.task)
        for previous, arg in zip(["", *args], args, strict=False):
            if previous != "--run_dir" and (match := re.match(r"\w*RUN\b|runs/\w+", arg)):
                self._ensure_run(match[0])
        args = [re.sub(r"^(MY_)?DATA\b", lambda _: self._ensure_data(task), arg) for arg in args]
        args += next((SHORTENING_FLAGS[arg] for arg in args[:2] if arg in SHORTENING_FLAGS), [])
        if args[0] in REPORTING_COMMANDS and not self.writes_reports:
            args.append("--report=false")
        run_cli(*["colour" if arg == "ROI" else arg for arg in args])

    def _ensure_data(self, task):
        """Return the name of the page's copy of the task's simulated data."""
        if not (root := self.directory / f"{task}_data").exists():
            shutil.copytree(simulate_data(task, self.directory.parent), root)
        return root.name

    def _ensure_run(self, run_name):
        if not (self.directory / run_name).exists():
            ventralis.fit(TASKS[self.task][1], self._ensure_data(self.task), run_name)


# The other pages with code have their own tests below.
@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if read_code_blocks(page) and page.stem not in ("code", "fmri", "python")
    ],
    ids=lambda page: page.stem,
)
@pytest.mark.slow
def test_the_blocks_of_a_page_run(page, working_directory):
    PageRunner(page, working_directory).run_blocks()


@pytest.mark.slow
def test_the_fmri_guide_recovers_the_planted_signal(working_directory):
    namespace = PageRunner(DOCS / "fmri.md", working_directory, writes_reports=True).run_blocks()
    assert read_metrics(working_directory / "runs/mine")["by_roi"]["FFA"]["mean_r"] > 0.9
    assert (working_directory / "runs/mine/brain/sub-01_r.nii.gz").exists()
    assert namespace["trusted"].shape == (4, 6)


def test_the_python_guide_starts_with_five_lines_that_write_no_file(working_directory):
    (_, setup_code), (_, fit_code), *_ = read_code_blocks(DOCS / "python.md")
    namespace = {}
    exec(setup_code + fit_code, namespace)
    assert len([line for line in fit_code.splitlines() if line]) <= 5
    assert namespace["result"].metrics["mean_r"] > 0.8
    assert len(namespace["result"].scores) == 12
    assert not list(working_directory.iterdir())


@pytest.mark.slow
def test_the_python_guide_gives_the_results_that_it_states(working_directory):
    variables = {}
    for _, code in read_code_blocks(DOCS / "python.md"):
        exec(code, variables)
    results = {name: value for name, value in variables.items() if type(value) is ventralis.Result}
    for name, result in results.items():
        assert result.metrics["mean_r"] > 0.6, name

    metrics = results["grouped"].metrics
    assert (metrics["n_images"], set(metrics["by_roi"])) == (100, {"V1", "V4"})
    assert "concept" in metrics["fold_source"]
    assert metrics["mean_r"] < metrics["mean_ceiling_r"] < 1
    assert results["tested"].metrics["n_images"] == 20
    assert variables["predicted"].shape == (20, 12)
    assert list(results["combined"].scores.filter(like="share_")) == [
        "share_color",
        "share_captions",
    ]
    joint_model = ReadoutEncoder([variables["backbone"]])
    joint_r = ventralis.fit(joint_model, variables["both_data"]).metrics["mean_r"]
    assert joint_r > results["combined"].metrics["mean_r"]
    assert results["configured"].metrics["fold_source"].startswith("10 folds")

    expected = results["from_module"].model.predict(variables["new_images"])
    pd.testing.assert_frame_equal(variables["reloaded"].predict(variables["new_images"]), expected)
    shapes = {name: values.shape for name, values in variables["exported"].items()}
    assert shapes == {"conv1": (100, 8, 3, 3), "conv2": (100, 16, 2, 2)}
    np.testing.assert_allclose(variables["manual"], variables["automatic"], atol=1e-4)
    caption_weights = variables["weights"].bands["captions"]
    assert np.corrcoef(caption_weights.ravel(), variables["true_weights"].ravel())[0, 1] > 0.7
    assert variables["band_weights"][0].shape == (20, 12)
    assert (variables["disagreement"] > 0).all(axis=None)
    assert variables["report_path"].is_file()

    assert variables["printer"].mean_r == pytest.approx(results["from_images"].metrics["mean_r"])
    test_r = results["tested"].metrics["mean_r"]
    assert variables["test_metrics"]["test/mean_r"] == pytest.approx(test_r)
    actual = np.concatenate([batch["prediction"] for batch in variables["batches"]])
    np.testing.assert_allclose(actual[80:], variables["predicted"], atol=1e-5)
    assert variables["restored"].is_fitted
    assert variables["ridge"].predict(variables["features"]).shape == (100, 12)


@pytest.mark.distributed
@pytest.mark.cpu_only
def test_the_python_guides_script_runs_on_two_processes(working_directory):
    (code,) = re.findall(r"```py\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)
    (working_directory / "fit.py").write_text(code)
    write_data(working_directory / "my_data")
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    subprocess.run([sys.executable, "fit.py"], env=environment, check=True, timeout=600)
    assert read_metrics(working_directory / "runs/ddp")["mean_r"] > 0.9


@pytest.fixture
def example_modules(working_directory, monkeypatch):
    """Write the files of docs/code.md, and afterwards undo their imports and registrations."""
    module_names = []
    for _, code in read_code_blocks(DOCS / "code.md"):
        if match := re.match(r"# (\w+)\.py\n", code):
            (working_directory / f"{match[1]}.py").write_text(code)
            module_names.append(match[1])
    monkeypatch.syspath_prepend(working_directory)
    with patch.dict(READERS), patch.dict(FEATURE_SOURCES), patch.dict(READOUTS):
        yield module_names
    for name in module_names:
        sys.modules.pop(name, None)


def test_the_contributor_examples_fit_save_and_load(working_directory, example_modules):
    assert example_modules == ["npz_reader", "grid_source", "neighbor_readout"]
    root = working_directory / "MY_DATA"
    trials, responses = write_data(root, n_images=150)
    responses[0, 0] = np.nan
    np.savez(root / "recording.npz", images=trials.image.to_numpy(str), responses=responses)
    for name in ("trials.csv", "responses.npy"):
        (root / name).unlink()
    _, colors = write_images(working_directory / "NEW_IMAGES", 9, seed=5)

    *_, (_, code) = [block for block in read_code_blocks(DOCS / "code.md") if block[0] == "python"]
    exec(code, variables := {})
    result, predicted = variables["result"], variables["predicted"]
    assert result.scores.target.tolist() == ["v0", "v1", "v2", "v3", "v4"]
    assert result.metrics["model"]["readout"] == "neighbors"
    assert result.metrics["mean_r"] > 0.7
    assert np.corrcoef(predicted.to_numpy().ravel(), colors[:, :5].ravel())[0, 1] > 0.7
    pd.testing.assert_frame_equal(predicted, result.model.predict("NEW_IMAGES"))


def list_public_names():
    exported = [
        f"{name}.{item}" for name in PUBLIC_PACKAGES for item in import_module(name).__all__
    ]
    return [*exported, *OTHER_PUBLIC_NAMES]


def get_parameter_defaults(function):
    """Return each parameter's default, in order. That of a required one is `Parameter.empty`."""
    parameters = inspect.signature(function).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items() if name != "self"}
    if dataclasses.is_dataclass(function):  # BackboneSpec's signature omits `module`.
        return {
            field.name: defaults.get(field.name, field.default)
            if field.default_factory is dataclasses.MISSING
            else field.default_factory()
            for field in dataclasses.fields(function)
        }
    return defaults


@pytest.mark.parametrize("name", list_public_names())
def test_the_api_reference_has_every_name_parameter_and_default(name):
    match = re.search(rf"`{re.escape(name)}(\([^`]*\))?`", (DOCS / "api.md").read_text())
    assert match, f"docs/api.md lacks {name}"
    value = pkgutil.resolve_name(name)
    if inspect.isclass(value) and (inspect.isabstract(value) or issubclass(value, Exception)):
        return
    signature = ast.parse(f"def function{match[1] or '()'}: pass")
    namespace = dict(vars(import_module(value.__module__)))  # For defaults such as Windows()
    exec(compile(signature, "api.md", "exec"), namespace)
    documented = get_parameter_defaults(namespace["function"])
    assert list(documented.items()) == list(get_parameter_defaults(value).items())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_configs_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs
    for name in re.findall(r"-c (?:configs/)?([a-z]+/\w+)(?![\w/])", page.read_text()):
        assert (config.CONFIG_DIRECTORY / f"{name}.yaml").exists(), name


def test_the_manual_lists_every_page_and_command():
    for page in PAGES[1:]:
        assert f"(docs/{page.name})" in README.read_text()
    for command in COMMANDS:
        assert f"| `{command}" in (DOCS / "runs.md").read_text()
