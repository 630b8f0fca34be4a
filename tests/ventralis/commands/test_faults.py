"""Killed runs, full disks and damaged files: no result is lost or left incomplete."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from collections import namedtuple
from contextlib import suppress

import numpy as np
import psutil
import pytest

from datamodules import limits
from datamodules.io.files import open_atomic_stream
from datamodules.io.image_records import IMAGE_RECORD_CACHE_KEY
from numerics import memory
from tests import faulty_cli
from tests.helpers import (
    PIXEL_MODEL,
    build_fit_args,
    read_matrix,
    run_cli,
    run_cli_expecting_error,
    run_fit_command,
    truncate_file,
    write_data,
    write_images,
)
from ventralis.run import RunDirectory

pytestmark = [pytest.mark.usefixtures("empty_cache"), pytest.mark.cpu_only]
TRAINED_MODEL = {
    "class_path": "encoders.FinetuneEncoder",
    "init_args": {
        "backbone": {"name": "pixels", "size_px": 8, "taps": [{"layer": "output", "pool": 2}]},
        "phases": [{"epochs": 4, "batch_size": 16, "lr": 0.01}],
    },
}
TIMEOUT_S = 300


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Data, and uninterrupted runs on it."""
    root = tmp_path_factory.mktemp("reference")
    write_data(root)
    run_fit_command(root, root / "fit", "--report=false")
    run_fit_command(root, root / "trained", "--report=false", model=TRAINED_MODEL)
    run_cli(*build_predict_args(root, root / "predict"))
    return root


def build_predict_args(root, run_dir):
    flags = ["--ckpt_path", root / "fit", "--images", root / "images"]
    return ["predict", *flags, "--run_dir", run_dir]


def describe_job(reference, name, run_dir):
    """Return a command's arguments, and the name of its result file."""
    if name == "predict":
        return build_predict_args(reference, run_dir), "predictions.h5"
    model = TRAINED_MODEL if name == "trained" else PIXEL_MODEL
    return build_fit_args(reference, run_dir, "--report=false", model=model), "heldout.h5"


def run_with_fault(fault, args):
    """Return the exit code and the error output of one process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ventralis.commands.lightning", "torch._dynamo"])
    environment = {"FAULT": fault, "VENTRALIS_CACHE": os.environ["VENTRALIS_CACHE"]}
    reading, writing = context.Pipe(duplex=False)
    arguments = [str(arg) for arg in args], environment, writing
    process = context.Process(target=faulty_cli.run_forked, args=arguments, daemon=True)
    process.start()
    writing.close()
    process.join(TIMEOUT_S)
    process.kill()
    return process.exitcode, os.read(reading.fileno(), 2**16).decode()


def run_two_ranks_with_fault(fault, args):
    """Return the exit code and the error output, once every rank has closed it."""
    flags = [*map(str, args), "--trainer.devices=2", "--trainer.strategy=ddp"]
    with subprocess.Popen(
        [sys.executable, faulty_cli.__file__, *flags],
        env=os.environ | {"FAULT": fault},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            errors = process.communicate(timeout=TIMEOUT_S)[1]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, errors


def list_cache_files(cache):
    return [path for path in cache.glob("features/*/*") if path.suffix in (".data", ".index")]


def count_cached_blocks(cache):
    paths = [path for path in cache.glob("*/*/*.index") if IMAGE_RECORD_CACHE_KEY not in path.parts]
    return sum(path.read_bytes().count(b"\n") for path in paths)


def assert_recovers(reference, name, run_dir, cache):
    assert (run_dir / "UNFINISHED.txt").exists()
    assert "has not finished" in run_cli_expecting_error("report", run_dir)
    args, result = describe_job(reference, name, run_dir)
    run_cli(*args)
    np.testing.assert_array_equal(
        read_matrix(run_dir / result), read_matrix(reference / name / result)
    )
    assert not [*run_dir.glob("UNFINISHED.txt"), *run_dir.rglob("*.partial")]
    # Each of 4 batches is a block per tap. Only a batch that lacks a tap is computed again.
    assert count_cached_blocks(cache) <= 4 * 2 + 4


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("fit", "kill 0 1 config.yaml"),
        ("fit", "kill 0 6 .index"),
        ("fit", "kill 0 1 model.ckpt"),
        ("fit", "kill 0 1 heldout.h5"),
        ("fit", "kill 0 1 UNFINISHED.txt"),
        ("fit", "terminate 0 1 .index"),
        ("fit", "interrupt 0 1 heldout.h5"),
        ("predict", "kill 0 5 .index"),
        ("predict", "kill 0 1 predictions.h5"),
    ],
)
@pytest.mark.subprocess
def test_a_killed_run_is_finished_by_its_rerun(reference, tmp_path, empty_cache, name, fault):
    code, _ = run_with_fault(fault, describe_job(reference, name, tmp_path / "run")[0])
    assert code == (-signal.SIGKILL if "kill" in fault else 1)
    assert_recovers(reference, name, tmp_path / "run", empty_cache)


@pytest.mark.parametrize("fault", ["kill 0 2 last.ckpt", "kill 0 1 UNFINISHED.txt"])
@pytest.mark.subprocess
def test_a_killed_gradient_fit_resumes(reference, tmp_path, empty_cache, capsys, fault):
    assert (
        run_with_fault(fault, describe_job(reference, "trained", tmp_path / "run")[0])[0]
        == -signal.SIGKILL
    )
    assert_recovers(reference, "trained", tmp_path / "run", empty_cache)
    assert "Resuming from" in capsys.readouterr().out
    assert not (tmp_path / "run/progress").exists()


@pytest.mark.parametrize(
    "fault", ["kill 0 1 maps", "kill 0 1 UNFINISHED.txt", "full 0 1 config.yaml"]
)
@pytest.mark.subprocess
def test_meaning_maps_appear_together(tmp_path, fault):
    backbone = {"name": "pixels", "size_px": 32, "taps": [{"layer": "output", "pool": "none"}]}
    settings = {"dense": True, "backbones": [backbone]}
    model = {"class_path": "encoders.MeaningEncoder", "init_args": settings}
    run_cli("simulate", "meaning", tmp_path, "--images=20")
    run_fit_command(
        tmp_path,
        tmp_path / "fit",
        "--data=datamodules.MeaningDataModule",
        "--report=false",
        model=model,
    )
    run_cli(*build_predict_args(tmp_path, tmp_path / "reference"))
    assert run_with_fault(fault, build_predict_args(tmp_path, tmp_path / "run"))[0] != 0
    assert (tmp_path / "run/UNFINISHED.txt").exists()
    assert len(list(tmp_path.glob("run/maps/*.npy"))) == 20 * ("UNFINISHED" in fault)
    run_cli(*build_predict_args(tmp_path, tmp_path / "run"))
    actual, expected = (
        {path.name: path.read_bytes() for path in (tmp_path / name).rglob("*") if path.is_file()}
        for name in ("run", "reference")
    )
    assert actual == expected


@pytest.mark.subprocess
def test_damaged_progress_is_made_again(reference, tmp_path, empty_cache):
    run_with_fault("kill 0 2 last.ckpt", describe_job(reference, "trained", tmp_path / "run")[0])
    truncate_file(next(tmp_path.glob("run/progress/*/last.ckpt")))
    assert_recovers(reference, "trained", tmp_path / "run", empty_cache)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("fit", "kill 0 1 launch"),
        ("fit", "kill 1 2 .index"),
        ("fit", "full 0 1 config.yaml"),
        ("predict", "kill 0 3 .index"),
    ],
)
@pytest.mark.distributed
def test_no_rank_outlives_a_fault(reference, tmp_path, empty_cache, name, fault):
    code, _ = run_two_ranks_with_fault(fault, describe_job(reference, name, tmp_path / "run")[0])
    assert code != 0
    assert (tmp_path / "run/UNFINISHED.txt").exists()
    args, result = describe_job(reference, name, tmp_path / "run")
    run_cli(*args)
    np.testing.assert_array_equal(
        read_matrix(tmp_path / "run" / result), read_matrix(reference / name / result)
    )


@pytest.mark.parametrize(
    ("name", "fault", "file"),
    [
        ("fit", "full 0 3 .data", ".data"),
        ("fit", "full 0 1 config.yaml", "model.ckpt"),
        ("trained", "full 0 1 last.ckpt", "last.ckpt"),
        ("predict", "full 0 1 config.yaml", "predictions.h5"),
    ],
)
@pytest.mark.subprocess
def test_a_full_disk_ends_in_one_message(reference, tmp_path, empty_cache, name, fault, file):
    if "config.yaml" in fault:  # With an empty cache, the features would fill the disk first.
        run_cli(*build_predict_args(reference, tmp_path / "warm"))
    code, errors = run_with_fault(fault, describe_job(reference, name, tmp_path / "run")[0])
    assert "Traceback" not in errors
    assert code == 1
    assert "Error: There is no room for" in errors.splitlines()[-1]
    assert f"{file}: " in errors
    assert not list(tmp_path.rglob("*.partial"))
    assert_recovers(reference, name, tmp_path / "run", empty_cache)


@pytest.mark.subprocess
def test_a_report_that_fails_costs_no_result(reference, tmp_path):
    _, errors = run_with_fault(
        "full 0 1 UNFINISHED.txt", build_fit_args(reference, tmp_path / "run")
    )
    assert "is finished, but has no report" in errors
    assert "holds a finished run" in run_cli_expecting_error(
        *build_fit_args(reference, tmp_path / "run")
    )
    run_cli("report", tmp_path / "run")
    assert (tmp_path / "run/report.html").exists()


def flip_last_value(path):
    content = path.read_bytes()
    path.write_bytes(content[:-2] + bytes([content[-2] ^ 0x40]) + content[-1:])


@pytest.mark.parametrize("damage", [truncate_file, flip_last_value])
def test_a_damaged_cache_gives_the_same_numbers(reference, tmp_path, empty_cache, damage):
    run_cli(*build_predict_args(reference, tmp_path / "first"))
    for path in sorted(list_cache_files(empty_cache))[::3]:
        damage(path)
    run_cli(*build_predict_args(reference, tmp_path / "second"))
    second, first = (
        read_matrix(tmp_path / name / "predictions.h5") for name in ("second", "first")
    )
    np.testing.assert_array_equal(second, first)


@pytest.mark.subprocess
def test_a_run_directory_takes_one_run_at_a_time(reference, tmp_path):
    with RunDirectory(tmp_path / "run").lock():
        code, errors = run_with_fault("kill 0 1 never", build_fit_args(reference, tmp_path / "run"))
    assert code == 1
    assert "Another run is using" in errors


def test_an_image_replaced_under_its_name_is_embedded_anew(reference, tmp_path):
    def predict(seed, name):
        write_images(tmp_path / "images", 3, seed)
        run_cli(*build_predict_args(reference, tmp_path / name), "--images", tmp_path / "images")
        return read_matrix(tmp_path / name / "predictions.h5")

    _, colors = write_images(tmp_path / "images", 3, seed=7)
    predict(6, "old")
    np.testing.assert_allclose(predict(7, "new"), colors[:, :5], atol=0.2)


def test_the_cache_is_shown_and_cleared(reference, tmp_path, empty_cache, capsys):
    run_cli(*build_predict_args(reference, tmp_path / "run"))
    old_format_file = list_cache_files(empty_cache)[0].with_suffix(".safetensors")
    old_format_file.touch()
    size = limits.format_byte_count(
        sum(path.stat().st_size for path in list_cache_files(empty_cache))
    )
    (user_file := empty_cache / "features" / "mine.safetensors").touch()
    run_cli("cache")
    # A data file and an index for each of 2 taps and for the image records, and the old file
    assert f"features 7 files {size}" in " ".join(capsys.readouterr().out.split())
    run_cli("cache", "--clear")
    assert [path for path in empty_cache.rglob("*") if path.is_file()] == [user_file]


def test_a_job_too_large_for_the_disk_does_not_start(reference, tmp_path, monkeypatch):
    # 60 images: 204 features each, and 5 predictions, as float32.
    usage = namedtuple("usage", "free")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage(50_000))
        assert "at least 50.2 kB" in run_cli_expecting_error(
            *build_predict_args(reference, tmp_path / "run")
        )
    assert not (tmp_path / "run").exists()
    assert count_cached_blocks(tmp_path / "cache") == 0
    run_cli(*build_predict_args(reference, tmp_path / "run"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(2000))
    run_cli(*build_predict_args(reference, tmp_path / "cached"))


def test_a_job_too_large_for_its_memory_limit_does_not_start(reference, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text("0::/slurm/job7/step0\n")
    (tmp_path / "slurm/job7/step0").mkdir(parents=True)
    (tmp_path / "slurm/job7/step0/memory.max").write_text("max\n")
    (tmp_path / "slurm/job7/memory.max").write_text(f"{psutil.Process().memory_info().rss + 10**9}")
    monkeypatch.setattr(memory, "_PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    wide = "[{name: pixels, size_px: 1500, taps: [{layer: output, pool: none}]}]"
    message = run_cli_expecting_error(
        *build_fit_args(reference, tmp_path / "run", "--model.backbones", wide)
    )
    assert "needs at least 1.6 GB of memory" in message
    assert not (tmp_path / "run").exists()


def test_bytes_that_a_full_disk_dropped_read_as_zeros(tmp_path):
    buffer = bytearray(b"garbage")
    with open_atomic_stream(tmp_path / "file") as stream:
        stream.write(b"abc")
        stream.seek(0)
        stream.readinto(buffer)
    assert buffer == b"abc\0\0\0\0"
