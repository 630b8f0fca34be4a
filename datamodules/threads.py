"""Running several tasks at once, each on its own share of the CPU cores."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

# More threads would only hold more results in memory; further cores go to each thread's operators.
MAX_THREAD_COUNT = 8
Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    max_thread_count: int = MAX_THREAD_COUNT,
    lookahead: int = 0,
) -> Iterator[Result]:
    """Yield `function(item)` in order, with `lookahead` items or one per thread in progress.

    Compared with intra-op parallelism, this keeps the cores busier and overlaps image decoding
    with computation.
    """
    core_count = torch.get_num_threads()
    thread_count = max(1, min(core_count, len(items), max_thread_count))
    pool = ThreadPoolExecutor(thread_count, "map", _set_core_count, (core_count // thread_count,))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max(thread_count, lookahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(core_count)


def _set_core_count(core_count: int) -> None:
    # A thread's first query adopts the process-wide setting, which would later override this one.
    torch.get_num_threads()
    torch.set_num_threads(core_count)
