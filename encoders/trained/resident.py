"""Pixels and responses that stay on the training device, as far as the memory budget allows.

Reading them copies only from pinned memory, so it never synchronizes the device.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.batches import ImageBatch
from datamodules.images import Stimulus
from datamodules.recording import Subject
from datamodules.resizing import PixelFormat
from numerics import memory
from numerics.arrays import transfer_to_device

_HOST = torch.device("cpu")


class ResidentPixels:
    """Keeps each image's pixels from their first use: on `device`, then on the host.

    Images that exceed both budgets are decoded again in every epoch.

    Args:
        device: Where `load_pixels` returns them.
        pixel_format: The backbone's; each call replaces its `size_px`.
    """

    def __init__(self, device: torch.device, pixel_format: PixelFormat) -> None:
        self._device, self._format = device, pixel_format
        self._free_bytes = {tier: memory.get_memory_budget(tier) for tier in (device, _HOST)}
        self._images: dict[tuple[str, int], Tensor] = {}

    def get_missing_formats(self, size_px: int, stimulus: Stimulus) -> list[PixelFormat]:
        """Return the formats of `stimulus` that a DataLoader should decode in advance."""
        is_resident = (stimulus.digest, size_px) in self._images
        return [] if is_resident else [self._format._replace(size_px=size_px)]

    def clear(self) -> None:
        """Free all pixels, even if a DataLoader still refers to this object."""
        self._images.clear()

    def load_pixels(self, stimuli: Sequence[Stimulus], size_px: int) -> Tensor:
        """Return (n, size_px, size_px, 3) uint8 pixels on the device."""
        if not stimuli:
            return torch.zeros(0, size_px, size_px, 3, dtype=torch.uint8, device=self._device)
        keys = [(stimulus.digest, size_px) for stimulus in stimuli]
        images = {key: self._images[key] for key in keys if key in self._images}
        if new := {key: x for key, x in zip(keys, stimuli, strict=True) if key not in images}:
            byte_count = len(new) * size_px * size_px * 3
            tier = next((x for x, free in self._free_bytes.items() if byte_count <= free), None)
            batch = ImageBatch(range(len(new)), list(new.values()))
            pixels = batch.load_format(self._format._replace(size_px=size_px), tier or self._device)
            if tier is not None:
                self._free_bytes[tier] -= byte_count
                self._images.update(zip(new, pixels, strict=True))
            images.update(zip(new, pixels, strict=True))
        if remote := {key: x for key, x in images.items() if x.device.type != self._device.type}:
            pixels = transfer_to_device(torch.stack(list(remote.values())), self._device)
            images.update(zip(remote, pixels, strict=True))
        return torch.stack([images[key] for key in keys])


class ResidentResponses:
    """Keeps the responses of as many subjects on `device` as its budget allows.

    Args:
        subjects: Their targets are concatenated. On the CPU their responses are not copied.
        image_count: The number of the DataModule's images.
        mean: (n_targets,) of the training responses.
        scale: (n_targets,) their SD.
        device: It must support the dtype of the responses.
    """

    def __init__(
        self,
        subjects: Sequence[Subject],
        image_count: int,
        mean: Tensor,
        scale: Tensor,
        device: torch.device,
    ) -> None:
        self._mean, self._scale = mean.to(device), scale.where(scale > 0, torch.nan).to(device)
        # Per subject and image, the row of its response, or -1
        self._response_rows = np.full((len(subjects), image_count), -1, np.int64)
        self._responses, free_bytes = [], memory.get_memory_budget(device)
        for subject, rows in zip(subjects, self._response_rows, strict=True):
            rows[subject.rows.numpy()] = np.arange(len(subject.rows))
            free_bytes -= subject.responses.nbytes
            self._responses.append(subject.responses.to(device if free_bytes >= 0 else _HOST))

    def compute_z_scores(self, image_rows: Sequence[int]) -> Tensor:
        """Return (len(image_rows), n_targets) float32 z-scores; NaN where missing or constant."""
        device, start = self._mean.device, 0
        shape = len(image_rows), len(self._mean)
        z_scores = torch.full(shape, torch.nan, dtype=torch.float32, device=device)
        all_rows = self._response_rows[:, list(image_rows)]
        for responses, rows in zip(self._responses, all_rows, strict=True):
            columns = slice(start, start := start + responses.shape[1])
            (seen,) = (rows >= 0).nonzero()
            measured = responses.index_select(0, _transfer_indices(rows[seen], responses.device))
            measured = transfer_to_device(measured, device)
            # In place, since `measured` is a copy and may hold all training images.
            scores = measured.to(self._mean.dtype).sub_(self._mean[columns])
            scores = scores.div_(self._scale[columns]).float()
            z_scores[:, columns].index_copy_(0, _transfer_indices(seen, device), scores)
        return z_scores


def _transfer_indices(indices: NDArray[np.int64], device: torch.device) -> Tensor:
    return transfer_to_device(torch.from_numpy(indices), device)
