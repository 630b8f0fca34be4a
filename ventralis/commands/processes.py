"""Ending the other ranks when rank 0 dies."""

import os
import threading
import time
from contextlib import suppress

import psutil

_RANK_ZERO_PID = "VENTRALIS_FIRST_RANK_PID"
_POLL_INTERVAL_S = 1


def watch_rank_zero() -> None:
    """Exit when the rank that started this process dies, if one started it.

    Lightning's rank 0 watches the others, but not the reverse. If it were killed before the
    rendezvous, they would hold their GPUs until a timeout of 30 minutes.
    """
    if os.environ.get("LOCAL_RANK", "0") == "0":
        os.environ[_RANK_ZERO_PID] = str(os.getpid())
    elif _RANK_ZERO_PID in os.environ:
        pid = int(os.environ[_RANK_ZERO_PID])
        threading.Thread(target=_exit_after_process, args=[pid], daemon=True).start()


def _exit_after_process(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_INTERVAL_S)
    os._exit(1)
