"""File size limits, and checks of the available memory and disk space."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path

import psutil

from datamodules.errors import InputError
from numerics.memory import get_memory_limit

# A file above these limits is assumed to be corrupt or misplaced. NSD's images have 0.2 million
# pixels, and all its trials at every cortical vertex are 7e10 values.
MAX_IMAGE_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 1_000_000_000
MAX_TABLE_BYTES = 500_000_000
MAX_ARRAY_VALUES = 200_000_000_000
MAX_AXIS_LENGTH = 20_000_000
# For arrays with a row per spike: 24 hours of 1,000 units at 100 spikes/s.
MAX_SPIKE_COUNT = 10_000_000_000


def format_byte_count(byte_count: float) -> str:
    """Format a size in decimal units, such as '4.7 GB'."""
    units = ("bytes", "kB", "MB", "GB", "TB")
    power = min(len(units) - 1, (len(str(int(byte_count))) - 1) // 3)
    return f"{byte_count / 1000**power:,.{1 if power else 0}f} {units[power]}"


def check_array_shape(path: Path, shape: Sequence[int], max_axis_length: int) -> None:
    """Raise `InputError` if the `shape` in an array file's header exceeds the limits."""
    if prod(shape) > MAX_ARRAY_VALUES or max(shape, default=0) > max_axis_length:
        raise InputError(
            f"{path} has the shape {tuple(shape)}, but the limit is {MAX_ARRAY_VALUES:,} values "
            f"and {max_axis_length:,} per axis. Check its axes, or split it."
        )


def check_memory(required_bytes: float, operation: str, fix: str) -> None:
    """Raise `InputError` if allocating `required_bytes` would exceed the memory limit."""
    available_bytes = get_memory_limit() - psutil.Process().memory_info().rss
    if required_bytes > available_bytes:
        raise InputError(
            f"{operation} needs at least {format_byte_count(required_bytes)} of memory, and this "
            f"machine or job has {format_byte_count(max(0, available_bytes))} left. {fix}"
        )


def check_disk_space(bytes_by_directory: Mapping[Path, float], fix: str) -> None:
    """Raise `InputError` if a disk lacks the space for its directories, which need not exist."""
    bytes_by_device: Counter[int] = Counter()
    for directory, byte_count in bytes_by_directory.items():
        ancestor = next(filter(Path.exists, (directory.resolve(), *directory.resolve().parents)))
        device, free_bytes = ancestor.stat().st_dev, shutil.disk_usage(ancestor).free
        bytes_by_device[device] += int(byte_count)
        if bytes_by_device[device] > free_bytes:
            raise InputError(
                f"The run needs at least {format_byte_count(bytes_by_device[device])} on the disk "
                f"of {directory}, which has {format_byte_count(free_bytes)} free. {fix}"
            )
