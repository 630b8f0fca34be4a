"""Decodes and resizes images ahead of the network that consumes them."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from typing import TypeVar

import torch

from datamodules.images import Stimulus
from datamodules.resizing import PixelFormat
from datamodules.threads import map_in_threads
from datamodules.workers import map_on_all_cores
from numerics import memory
from numerics.arrays import split_range

# Returns the formats in which an image's pixels will be loaded; none if its features are cached.
PixelFormatGetter = Callable[[Stimulus], Collection[PixelFormat]]
Result = TypeVar("Result")

CPU_CHUNK_SIZE = 16
# Per image of a chunk. A 12 GB card gets chunks of 32 images, and an 80 GB card of 256.
_CUDA_BUDGET_BYTES = 48_000_000
_PREFETCHED_CHUNK_COUNT = 2


def get_chunk_size(device: torch.device) -> int:
    """Return the number of images that a frozen network on `device` processes at a time."""
    if device.type != "cuda":
        return CPU_CHUNK_SIZE
    image_count = memory.get_memory_budget(device) // _CUDA_BUDGET_BYTES
    return CPU_CHUNK_SIZE * max(1, image_count // CPU_CHUNK_SIZE)


def prefetch_pixels(
    chunks: Sequence[Sequence[Stimulus]], get_formats: PixelFormatGetter
) -> Generator[list[Stimulus], None, None]:
    """Yield each chunk's stimuli with their resized pixels, while workers decode the next ones."""
    requests = [
        [(stimulus, set(get_formats(stimulus)).difference(stimulus.resized)) for stimulus in chunk]
        for chunk in chunks
    ]
    tasks = [(stimulus, formats) for chunk in requests for stimulus, formats in chunk if formats]
    lookahead = _PREFETCHED_CHUNK_COUNT * max(map(len, chunks), default=0)
    # Resizing alone hardly holds the GIL, and a fork would keep the stored pixels allocated.
    is_decoding = 2 * sum(stimulus.is_in_memory for stimulus, _ in tasks) < len(tasks)
    results = map_on_all_cores(
        lambda task: task[0].resize_pixels(task[1]), tasks, lookahead, allow_processes=is_decoding
    )
    with closing(results):
        for chunk in requests:
            stimuli = [
                stimulus.attach_pixels(next(results)) if formats else stimulus
                for stimulus, formats in chunk
            ]
            if chunk is requests[-1]:  # Lightning does not resume an iterator after its last batch.
                results.close()
            yield stimuli


def map_image_chunks(
    function: Callable[[Sequence[Stimulus]], Result],
    stimuli: Sequence[Stimulus],
    get_formats: PixelFormatGetter,
    device: torch.device,
) -> Iterator[Result]:
    """Yield `function(chunk)` for chunks sized for `device`. No images make one empty chunk.

    The CPU processes several chunks at once. A GPU is driven by the calling thread.
    """
    chunks = [stimuli[rows] for rows in split_range(max(1, len(stimuli)), get_chunk_size(device))]
    if device.type != "cpu":
        with closing(prefetch_pixels(chunks, get_formats)) as prefetched:  # Ends the workers.
            yield from map(function, prefetched)
        return

    def process_chunk(chunk: Sequence[Stimulus]) -> Result:
        return function(
            [item.attach_pixels(item.resize_pixels(get_formats(item))) for item in chunk]
        )

    yield from map_in_threads(process_chunk, chunks)
