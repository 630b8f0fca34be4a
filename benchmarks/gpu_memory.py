"""Run a command of Ventralis as on a GPU with less memory, and save its peak GPU memory.

    python -m benchmarks.gpu_memory GIGABYTES OUTPUT_FILE fit ...

The memory budgets are those of such a card, and torch's allocator fails beyond its size.
"""

import sys
from pathlib import Path

import cli
from ventralis.commands.startup import import_libraries

# The CUDA context and the libraries' kernels are outside torch's allocator.
_CONTEXT_BYTES = 10**9


def main(memory_bytes: float, output_file: Path) -> None:
    import_libraries()  # As in the command's own process, before anything else imports them
    import torch

    from numerics import memory

    total_bytes = torch.cuda.get_device_properties(0).total_memory
    memory_bytes, get_budget = min(memory_bytes, total_bytes), memory.get_memory_budget
    torch.cuda.set_per_process_memory_fraction((memory_bytes - _CONTEXT_BYTES) / total_bytes)
    scales = {"cuda": memory_bytes / total_bytes}
    memory.get_memory_budget = lambda device: int(get_budget(device) * scales.get(device.type, 1))
    cli.main()
    output_file.write_text(str(torch.cuda.max_memory_allocated()))


if __name__ == "__main__":
    main(1e9 * float(sys.argv.pop(1)), Path(sys.argv.pop(1)))
