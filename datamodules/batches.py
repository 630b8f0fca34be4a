"""Batches of images, and DataLoaders that shard them across ranks without duplicates."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from datamodules.images import Stimulus
from datamodules.prefetch import PixelFormatGetter, prefetch_pixels
from datamodules.resizing import PixelFormat

# Maps rows of a DataModule's images to their (len(rows), n_targets) responses.
ResponseGetter = Callable[[Sequence[int]], Tensor]


class ImageBatch:
    """A batch of images. Pixels are decoded on request, since cached features need none.

    It is no dataclass, so that Lightning neither copies nor casts it.

    Attributes:
        rows: Indices into the DataModule's `stimuli`. Under DDP a rank's last batch may be empty.
        stimuli: The images.
    """

    def __init__(
        self,
        rows: Sequence[int],
        stimuli: Sequence[Stimulus],
        get_responses: ResponseGetter | None = None,
    ) -> None:
        self.rows, self.stimuli, self._get_responses = rows, stimuli, get_responses
        self._pixels: dict[tuple[PixelFormat, torch.device], Tensor] = {}

    @property
    def names(self) -> list[str]:
        """The images' names."""
        return [stimulus.name for stimulus in self.stimuli]

    @property
    def responses(self) -> Tensor | None:
        """(n, n_targets) mean responses, NaN where missing; None if the data has none."""
        return None if self._get_responses is None else self._get_responses(self.rows)

    def load_pixels(
        self, size_px: int, crop: float | None = None, device: torch.device | None = None
    ) -> Tensor:
        """Return `load_format` of `PixelFormat(size_px, crop)`."""
        return self.load_format(PixelFormat(size_px, crop), device)

    def load_format(self, pixel_format: PixelFormat, device: torch.device | None = None) -> Tensor:
        """Return (n, size_px, size_px, 3) uint8 pixels.

        They are on `device`, by default the CPU. A copy to a CUDA device does not block the host.
        """
        device, size_px = device or torch.device("cpu"), pixel_format.size_px
        if (key := (pixel_format, device)) not in self._pixels:
            (stimuli,) = prefetch_pixels([self.stimuli], lambda _: [pixel_format])
            shape, is_cuda = (len(stimuli), size_px, size_px, 3), device.type == "cuda"
            pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=is_cuda)
            if stimuli:  # torch.stack would wait for OpenMP threads on cores that are decoding.
                images = [stimulus.load_pixels(*pixel_format).numpy() for stimulus in stimuli]
                np.stack(images, out=pixels.numpy())
            self._pixels[key] = pixels.to(device, non_blocking=is_cuda)
        return self._pixels[key]


@dataclass(frozen=True)
class Sampling:
    """Which images a DataLoader yields, and in which order.

    Attributes:
        mask: (n_images,) bool; None selects all images.
        batch_size: Replaces the DataModule's.
        get_seed: Maps an epoch to the seed that shuffles it; None keeps the images in order.
        get_pixel_formats: Replaces the DataModule's.
    """

    mask: Tensor | None = None
    batch_size: int | None = None
    get_seed: Callable[[int], int] | None = None
    get_pixel_formats: PixelFormatGetter | None = None


@dataclass
class ImageDataset(Dataset[ImageBatch]):
    """Maps a list of rows to their `ImageBatch`."""

    stimuli: Sequence[Stimulus]
    get_responses: ResponseGetter | None = None
    get_pixel_formats: PixelFormatGetter | None = None

    def __len__(self) -> int:
        return len(self.stimuli)

    def __getitem__(self, rows: Sequence[int]) -> ImageBatch:
        return ImageBatch(rows, [self.stimuli[row] for row in rows], self.get_responses)


class ImageLoader(DataLoader[ImageBatch]):
    """Yields batches whose pixels were decoded during the preceding steps."""

    dataset: ImageDataset

    def __iter__(self) -> Iterator[ImageBatch]:  # type: ignore[override]
        batches = list(super().__iter__())
        get_formats = self.dataset.get_pixel_formats or (lambda _: ())
        chunks = prefetch_pixels([batch.stimuli for batch in batches], get_formats)
        for batch, stimuli in zip(batches, chunks, strict=True):
            yield ImageBatch(batch.rows, stimuli, self.dataset.get_responses)


class ShardSampler(DistributedSampler[Sequence[int]]):
    """Yields one rank's batches of rows. All ranks take equally many steps, and no row repeats.

    Lightning would replace a sampler of another base class with one that pads the shards.
    """

    def __init__(
        self,
        rows: Sequence[int],
        batch_size: int,
        rank: int,
        world_size: int,
        chunk_size: int,
        get_seed: Callable[[int], int] | None,
    ) -> None:
        super().__init__(rows, world_size, rank, shuffle=False)  # type: ignore[arg-type]
        self._sharding = rows, batch_size, rank, world_size
        self._chunk_size, self._get_seed = chunk_size, get_seed

    def __len__(self) -> int:
        return len(self._list_batches())

    def __iter__(self) -> Iterator[Sequence[int]]:
        # A generator, because Lightning creates the iterator before it restores the epoch.
        yield from self._list_batches()

    def _list_batches(self) -> list[Sequence[int]]:
        if self._get_seed is None:
            return shard_in_order(*self._sharding, self._chunk_size)
        return shard_shuffled(*self._sharding, self._get_seed(self.epoch))


def shard_in_order(
    rows: Sequence[int], batch_size: int, rank: int, world_size: int, chunk_size: int
) -> list[Sequence[int]]:
    """Return a rank's batches of consecutive rows. The last may be empty.

    The last step is divided in multiples of `chunk_size`, so that the networks receive the same
    chunks for any `world_size`.
    """
    batches = []
    for start in range(0, len(rows), batch_size * world_size):
        size = min(batch_size, chunk_size * ceil((len(rows) - start) / world_size / chunk_size))
        batches.append(rows[start + rank * size : start + (rank + 1) * size])
    return batches


def shard_shuffled(
    rows: Sequence[int], batch_size: int, rank: int, world_size: int, seed: int
) -> list[Sequence[int]]:
    """Return a rank's batches for gradient steps, of nearly equal size and in random order."""
    step_count = max(1, round(len(rows) / (batch_size * world_size)))
    batches = np.array_split(np.random.default_rng(seed).permutation(rows), step_count * world_size)
    return [batch.tolist() for batch in batches[rank::world_size]]
