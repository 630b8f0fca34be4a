"""SLURM jobs, emulated by their environment variables and a stub of `scontrol`."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.plugins.environments import SLURMEnvironment

from datamodules import InputError
from encoders import FinetuneEncoder
from tests.helpers import (
    build_fit_args,
    read_matrix,
    run_cli,
    run_cli_expecting_error,
    run_cli_process,
    run_fit_command,
    write_data,
)
from tests.ventralis.commands.test_faults import TRAINED_MODEL
from ventralis.slurm import create_trainer

pytestmark = pytest.mark.cpu_only
JOB = {"JOB_ID": 7, "JOB_NAME": "fit", "NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}


@pytest.fixture(autouse=True)
def _slurm_job(tmp_path, monkeypatch):
    for name, value in JOB.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    handler = signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGUSR1, handler)


def test_a_requeued_job_resumes_from_its_progress(tmp_path, monkeypatch):
    expected = read_matrix(
        run_fit_command(tmp_path, tmp_path / "expected", "--report=false", model=TRAINED_MODEL)
        / "heldout.h5"
    )
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > scontrol_args\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    epochs, start_epoch = [], FinetuneEncoder.on_train_epoch_start

    def preempt_in_third_epoch(self):
        epochs.append(self.current_epoch)
        if len(epochs) == 3:
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGTERM)
        start_epoch(self)

    monkeypatch.setattr(FinetuneEncoder, "on_train_epoch_start", preempt_in_third_epoch)
    args = build_fit_args(tmp_path, "null", "--report=false", model=TRAINED_MODEL)
    assert "SIGTERM" in run_cli_expecting_error(*args)
    assert Path("scontrol_args").read_text() == "requeue 7\n"
    (run_dir,) = Path("runs").iterdir()
    assert not list(run_dir.glob("hpc_ckpt*"))
    (run_dir / "hpc_ckpt_1.ckpt").write_text("fails if it is loaded")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    run_cli(*args)
    assert epochs == [0, 1, 2, 2, 3]
    np.testing.assert_array_equal(read_matrix(run_dir / "heldout.h5"), expected)


@pytest.mark.distributed
def test_one_task_starts_a_process_per_device(tmp_path):
    Path("rank_recorder.py").write_text(
        "import pathlib, lightning\n"
        "class Recorder(lightning.Callback):\n"
        "    def on_fit_start(self, trainer, module):\n"
        "        pathlib.Path(f'rank{trainer.global_rank}of{trainer.world_size}').touch()\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        args = build_fit_args(tmp_path, "run", "--trainer.callbacks=rank_recorder.Recorder")
        run_cli_process(*args, n_ranks=2)
    assert sorted(path.name for path in tmp_path.glob("rank?of?")) == ["rank0of2", "rank1of2"]


def test_the_task_count_must_match_the_devices(monkeypatch):
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False}
    for overrides in ({"num_nodes": 2}, {"plugins": SLURMEnvironment(auto_requeue=False)}):
        with pytest.raises(InputError, match="SLURM_NTASKS is 1"):
            create_trainer(options | overrides)
    monkeypatch.setenv("SLURM_NTASKS", "2")
    with pytest.raises(InputError, match="ntasks-per-node=2"):
        create_trainer(options)
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "2")
    assert create_trainer(options).strategy.cluster_environment.creates_processes_externally
