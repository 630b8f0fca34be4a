"""The amount of data that may stay resident on the host or on a device."""

import os
import re
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

# Pixels, features, kernels, responses and predictions each get this fraction. A full NSD subject
# then stays resident on a 12 GB card.
_BUDGET_FRACTION = 0.15
# The number of ranks on this host under torchrun, SLURM and Lightning's own launcher
_RANK_COUNT_VARIABLES = ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "WORLD_SIZE")
_CGROUP_ROOT, _PROCESS_CGROUP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def get_memory_budget(device: torch.device) -> int:
    """Return the bytes that one kind of data may occupy on `device`. Larger data is streamed."""
    text = os.environ.get("VENTRALIS_MEMORY_FRACTION") or str(_BUDGET_FRACTION)
    if not re.fullmatch(r"0|0?\.\d+|1(\.0*)?", text):
        raise ValueError(f"VENTRALIS_MEMORY_FRACTION is '{text}', not a number from 0 to 1.")
    if device.type == "cuda":
        return int(float(text) * torch.cuda.get_device_properties(device).total_memory)
    world_size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    rank_count = next(filter(None, map(os.environ.get, _RANK_COUNT_VARIABLES)), world_size)
    return int(float(text) * get_memory_limit() / int(rank_count))


def get_memory_limit() -> int:
    """Return the bytes of memory and swap, or the cgroup limit of SLURM or a container if lower."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    lines = _PROCESS_CGROUP_FILE.read_text().splitlines() if _PROCESS_CGROUP_FILE.exists() else []
    for line in lines:
        _, controllers, cgroup = line.split(":", 2)
        if controllers in ("", "memory"):
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"
            for ancestor in (Path(cgroup), *Path(cgroup).parents):
                path = _CGROUP_ROOT / controllers / ancestor.relative_to("/") / file_name
                if path.is_file() and (text := path.read_text().strip()).isdigit():
                    limits.append(int(text))
    return min(limits)
