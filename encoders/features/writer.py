"""Writing features in background threads."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

_THREAD_COUNT = 4
_MAX_PENDING_BYTES = 2**28


class BackgroundWriter:
    """Runs writes in threads, with a limit on the memory that they hold. It is thread-safe.

    A failed write stays in the queue, so that every later call raises its error.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREAD_COUNT, "writer")
        self._pending: deque[tuple[Future[None], int]] = deque()
        self._lock = threading.Lock()

    def submit(self, write: Callable[[], None], byte_count: int) -> None:
        """Queue `write`, which holds `byte_count` bytes, and block while the queue is too large."""
        with self._lock:
            self._pending.append((self._pool.submit(write), byte_count))
            # The newest write may exceed the limit, so that it overlaps with the next batch.
            while self._pending and (
                self._pending[0][0].done()
                or sum(size for _, size in self._pending) - byte_count > _MAX_PENDING_BYTES
            ):
                self._wait_for_oldest_write()

    def flush(self) -> None:
        """Block until all writes are complete."""
        with self._lock:
            while self._pending:
                self._wait_for_oldest_write()

    def close(self) -> None:
        """Finish all writes and end the threads, without raising the writes' errors."""
        self._pool.shutdown()

    def _wait_for_oldest_write(self) -> None:
        self._pending[0][0].result()
        self._pending.popleft()
