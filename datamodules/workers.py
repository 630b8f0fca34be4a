"""Decodes many images on all cores: in forked processes if they pay, and else in threads."""

import gc
import mmap
import multiprocessing
import pickle
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from math import ceil
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader

from datamodules.errors import InputError
from datamodules.threads import map_in_threads
from numerics.arrays import split_range

Item = TypeVar("Item")
Result = TypeVar("Result")

# Items per task, which amortizes the cost of dispatching it
_MAX_GROUP_SIZE = 8
# Decoding a PNG holds the GIL for a tenth of its time, so threads suffice for a few cores.
_MIN_PROCESS_COUNT = 6
# Fewer images do not repay a fork.
_MIN_ITEMS_PER_PROCESS = 128
# The shared memory for one task's results. Larger results pass through a pipe.
_SLOT_BYTES = 2**24
# After freeing an allocation of up to 32 MiB, glibc keeps smaller ones in its heap. Otherwise each
# image's buffers are mapped anew, at 400 page faults.
_HEAP_THRESHOLD_BYTES = 30 * 2**20


def map_on_all_cores(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    lookahead: int = 0,
    allow_processes: bool = True,
) -> Generator[Result, None, None]:
    """Yield `function(item)` in order, at least `lookahead` items ahead of the consumer.

    With `allow_processes` the results must be picklable, and side effects may be lost.
    """
    np.empty(_HEAP_THRESHOLD_BYTES, np.uint8)  # Allocated only to be freed
    core_count = torch.get_num_threads()
    group_size = min(max(1, len(items) // (16 * core_count)), _MAX_GROUP_SIZE)
    groups = [items[rows] for rows in split_range(len(items), group_size)]
    tasks_per_core = max(2, ceil(lookahead / group_size / core_count))

    def process_group(group: Sequence[Item]) -> list[Result]:
        return [function(item) for item in group]

    is_large = (
        core_count >= _MIN_PROCESS_COUNT and len(items) >= _MIN_ITEMS_PER_PROCESS * core_count
    )
    # Other start methods import torch in each worker, and run a script without a guard again.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    map_groups = _map_in_processes if allow_processes and is_large and can_fork else map_in_threads
    for results in map_groups(process_group, groups, core_count, tasks_per_core * core_count):
        yield from results


def _map_in_processes(
    function: Callable[[Item], Result], items: Sequence[Item], process_count: int, lookahead: int
) -> Iterator[Result]:
    """Like `map_in_threads`, but in a DataLoader's workers, which exit with this process.

    Results return through anonymous shared memory. A pipe is too slow for pixels, and tensors would
    use /dev/shm, which has only 64 MB in a container.
    """
    # The DataLoader dispatches task `index + lookahead` before it yields result `index`.
    slots = [mmap.mmap(-1, _SLOT_BYTES) for _ in range(lookahead + 1)]

    def run_task(index: Any) -> bytes | InputError | None:
        try:
            content = pickle.dumps((index, function(items[index])), pickle.HIGHEST_PROTOCOL)
        except InputError as error:  # The DataLoader would add a traceback to its message.
            return error
        if len(content) > _SLOT_BYTES:
            return content
        slots[index % len(slots)][: len(content)] = content
        return None

    loader: DataLoader[Any] = DataLoader(
        range(len(items)),  # type: ignore[arg-type]
        batch_size=None,
        num_workers=process_count,
        collate_fn=run_task,
        worker_init_fn=_freeze_inherited_objects,
        multiprocessing_context="fork",
        generator=torch.Generator(),
        prefetch_factor=lookahead // process_count,
    )
    for index, content in enumerate(_start_workers(loader)):
        if isinstance(content, InputError):
            raise content
        task_index, result = pickle.loads(content or slots[index % len(slots)])
        assert task_index == index
        yield result


def _start_workers(loader: DataLoader[Any]) -> Iterator[Any]:
    """Return the loader's iterator. The workers end with its last reference."""
    # A worker that collects the parent's CUDA tensors aborts, so it starts with collection off.
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        return iter(loader)


def _freeze_inherited_objects(_worker_index: int) -> None:
    gc.freeze()
    gc.enable()
