"""The real command line, with a fault at a chosen moment.

`FAULT` is `KIND RANK NTH NAME`. It hits that rank just before the nth file whose name ends in
NAME is renamed, deleted or opened for appending, or with the NAME `launch` once it has started
another rank.
"""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

_FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "interrupt": lambda: os.kill(os.getpid(), signal.SIGINT),
    "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
    # As on a full disk, files can still be created, but not grow.
    "full": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, resource.RLIM_INFINITY)),
}


def main(args):
    from datamodules.io.image_records import IMAGE_RECORD_CACHE_KEY

    fault, rank, nth, name = os.environ["FAULT"].split()
    matches = []

    def inject_fault(event, arguments):
        is_change = event in ("os.rename", "os.remove") or (event == "open" and arguments[1] == "a")
        if is_change and os.environ.get("LOCAL_RANK", "0") == rank:
            path = str(arguments[event == "os.rename"])
            # Pixel digests are cached before the run starts, and are not features.
            matches.append(path.endswith(name) and IMAGE_RECORD_CACHE_KEY not in path)
            if matches[-1] and sum(matches) == int(nth):
                _FAULTS[fault]()

    def launch_with_fault(self, *args, start=subprocess.Popen.__init__, **options):
        start(self, *args, **options)
        if "LOCAL_RANK" in (options.get("env") or ()):
            _FAULTS[fault]()

    sys.addaudithook(inject_fault)
    if name == "launch":
        subprocess.Popen.__init__ = launch_with_fault
    import cli

    cli.main(args)


def run_forked(args, environment, errors):
    """Run in a process that was forked after the imports, which saves seconds per test."""
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(errors.fileno(), 2)
    main(args)


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    main(sys.argv[1:])
