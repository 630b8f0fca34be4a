"""Run a command of Ventralis, and save its CPU time by category and its feature cache reads.

    OMP_NUM_THREADS=1 python -m benchmarks.cpu_profile OUTPUT_DIRECTORY fit ...

Each rank writes `RANK.json`. Times are CPU seconds, so a wait for the disk or for another rank
counts nothing. They are attributed per thread, which requires single-threaded operators. In nested
calls the outermost category gets the time. `other` is the rest of the process's time, and includes
this profiler's overhead.
"""

import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import cli
from ventralis.commands.startup import import_libraries

import_libraries()  # As in the command's own process, before anything else imports them

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

FUNCTIONS_BY_CATEGORY = {
    "imports": ("builtins:__import__", "importlib:import_module"),
    "decoding": (
        "PIL.ImageFile:ImageFile.load",
        "PIL.Image:Image.convert",
        "datamodules.images:resize_image",
    ),
    "networks": ("encoders.backbones.backbone:Backbone.__call__",),
    "loading networks": ("encoders.features.backbone_source:BackboneSource.__init__",),
}
_OPERATORS_BY_CATEGORY = {
    "products": "mm addmm bmm baddbmm addbmm mv addmv dot matmul einsum linear linear_pointwise",
    "factorizations": (
        "linalg_eigh linalg_eigvalsh linalg_qr linalg_svd linalg_cholesky linalg_cholesky_ex "
        "linalg_solve linalg_solve_ex linalg_solve_triangular linalg_inv_ex linalg_lstsq "
        "cholesky_solve cholesky_inverse geqrf ormqr"
    ),
}
_CATEGORY_BY_OPERATOR = {
    name: category for category, names in _OPERATORS_BY_CATEGORY.items() for name in names.split()
}


class CpuTimer(threading.local):
    """Adds the CPU seconds of calls to `times_s`, which all threads share."""

    def __init__(self, times_s: Counter[str], lock: threading.Lock) -> None:
        self.times_s, self.lock, self.is_timing = times_s, lock, False

    def time_call(
        self, category: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Return `function(*args, **kwargs)`, and add its time unless an outer call is timed."""
        if self.is_timing:
            return function(*args, **kwargs)
        self.is_timing, start = True, time.thread_time()
        try:
            return function(*args, **kwargs)
        finally:
            with self.lock:
                self.times_s[category] += time.thread_time() - start
            self.is_timing = False


class OperatorTimer(TorchDispatchMode):
    """Times the tensor operators of the current thread."""

    def __init__(self, timer: CpuTimer) -> None:
        super().__init__()
        self.timer = timer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_")
        category = _CATEGORY_BY_OPERATOR.get(name, "other operators")
        return self.timer.time_call(category, func, *args, **(kwargs or {}))


def wrap_function(name: str, wrapper: Callable[..., Any]) -> None:
    """Replace the function `module:attribute` with `wrapper(function, *args, **kwargs)`."""
    owner_name, _, attribute = name.replace(":", ".").rpartition(".")
    function = getattr(owner := resolve_name(owner_name), attribute)
    setattr(owner, attribute, lambda *args, **kwargs: wrapper(function, *args, **kwargs))


def main(output_directory: Path) -> None:
    timer, read_sizes = CpuTimer(Counter(imports=time.process_time()), threading.Lock()), []

    def call_with_operator_timer(function: Callable[..., None], *args: Any) -> None:
        with OperatorTimer(timer):
            function(*args)

    def record_reads(read: Callable[..., Any], *args: Any) -> Iterator[Any]:
        for rows, values in read(*args):
            read_sizes.append(values.nbytes)
            yield rows, values

    for category, names in FUNCTIONS_BY_CATEGORY.items():
        for name in names:
            wrap_function(name, partial(timer.time_call, category))
    wrap_function("threading:Thread.run", call_with_operator_timer)
    wrap_function("datamodules.io.feature_cache:FeatureCache.read", record_reads)
    call_with_operator_timer(cli.main)
    times_s = {**timer.times_s, "other": time.process_time() - timer.times_s.total()}
    profile = {"times_s": times_s, "read_bytes": sum(read_sizes)}
    (output_directory / f"{os.environ.get('RANK', 0)}.json").write_text(json.dumps(profile))


if __name__ == "__main__":
    main(Path(sys.argv.pop(1)))
