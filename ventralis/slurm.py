"""Creating a Trainer that starts the requested processes and resumes correctly under SLURM."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from datamodules.errors import InputError


def create_trainer(options: Mapping[str, Any]) -> Trainer:
    """Return `Trainer(**options)`, with Lightning's SLURM defaults corrected inside a SLURM job."""
    if not SLURMEnvironment.detect():
        return Trainer(**options)
    user_plugins = options.get("plugins") or []
    plugins = list(user_plugins) if isinstance(user_plugins, list) else [user_plugins]
    candidates = [*plugins, getattr(options.get("strategy"), "cluster_environment", None)]
    environment = next((item for item in candidates if isinstance(item, ClusterEnvironment)), None)
    task_count = int(os.environ["SLURM_NTASKS"])
    starts_own_ranks = False
    if environment is None and not TorchElasticEnvironment.detect():
        try:
            environment = SLURMEnvironment()
        except RuntimeError as error:
            raise InputError(str(error)) from error
        # SLURMEnvironment starts no process, so a single task would use one of its devices.
        starts_own_ranks = task_count == 1
        plugins.append(LightningEnvironment() if starts_own_ranks else environment)
    trainer = Trainer(**{**options, "plugins": plugins})
    trainer._checkpoint_connector = _ConnectorWithoutHpcResume(trainer)
    if isinstance(environment, SLURMEnvironment):
        required_count = trainer.num_nodes * (1 if starts_own_ranks else trainer.num_devices)
        if isinstance(trainer.strategy, ParallelStrategy) and task_count != required_count:
            raise InputError(
                f"SLURM_NTASKS is {task_count}, but `trainer.num_nodes`={trainer.num_nodes} and "
                f"`trainer.devices`={trainer.num_devices} need one task per device. Use srun "
                f"--nodes={trainer.num_nodes} --ntasks-per-node={trainer.num_devices}."
            )
        _register_requeue_handler(environment)
    return trainer


class _ConnectorWithoutHpcResume(_CheckpointConnector):
    """Lightning would load an `hpc_ckpt_*` file into every stage, member and later command."""

    @property
    def _hpc_resume_path(self) -> None:
        return None


def _register_requeue_handler(environment: SLURMEnvironment) -> None:
    """Replace Lightning's handler, which saves an `hpc_ckpt_*`. A rerun uses `progress/`."""
    signal_number = environment.requeue_signal
    if (
        environment.auto_requeue
        and signal_number is not None
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal_number) == signal.SIG_DFL
    ):
        signal.signal(signal_number, _requeue_job)


def _requeue_job(*_: object) -> None:
    """Ask SLURM to requeue the job, which it then ends with SIGTERM."""
    if any(os.environ.get(name, "0") != "0" for name in ("SLURM_PROCID", "LOCAL_RANK")):
        return
    job_id = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job_id], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"Cannot requeue SLURM job {job_id}, so it continues: {error}", file=sys.stderr)
