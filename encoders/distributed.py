"""This process's rank under DDP, and the collectives between ranks."""

import io
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class DistributedContext:
    """A rank and the number of ranks. All ranks must call the collectives in the same order.

    The collectives take any picklable item. The tensors in it travel as tensors, from any device.
    """

    rank: int = 0
    world_size: int = 1

    def get_shard_slice(self, item_count: int, multiple: int = 1) -> slice:
        """Return this rank's range of items, in whole groups of `multiple`. It may be empty."""
        group_count = item_count // multiple
        start, stop = (group_count * rank // self.world_size for rank in (self.rank, self.rank + 1))
        return slice(start * multiple, stop * multiple)

    def assign_ranks(self, costs: Sequence[float]) -> list[int]:
        """Return a rank for each task, so that the ranks' total costs are nearly equal."""
        totals, ranks = [0.0] * self.world_size, [0] * len(costs)
        for task in sorted(range(len(costs)), key=lambda task: -costs[task]):
            ranks[task] = totals.index(min(totals))
            totals[ranks[task]] += costs[task]
        return ranks

    def gather(self, item: Item) -> list[Item]:
        """Return every rank's item on rank 0, and [] elsewhere.

        With several ranks, their tensors arrive on the CPU.
        """
        if self.world_size == 1:
            return [item]
        header, tensors = _pack(item)
        headers: list[Any] = [None] * self.world_size if self.rank == 0 else []
        dist.gather_object(header, headers or None, dst=0)
        if self.rank != 0:
            for tensor in filter(Tensor.numel, tensors):
                dist.send(_stage(tensor), 0)
            return []
        items = [_unpack(header, [tensor.cpu() for tensor in tensors])]
        for source, header in enumerate(headers[1:], 1):
            tensors = []
            for buffer in header.allocate_tensors():
                if buffer.numel():
                    dist.recv(buffer, source)
                tensors.append(buffer.cpu())
            items.append(_unpack(header, tensors))
        return items

    def all_gather(self, item: Item, device: torch.device = _CPU) -> list[Item]:
        """Return every rank's item on every rank. Received tensors arrive on `device`."""
        return [self.broadcast(item, source, device) for source in range(self.world_size)]

    def broadcast(self, item: Item | None, source: int = 0, device: torch.device = _CPU) -> Item:
        """Return the item of the rank `source`. Other ranks receive its tensors on `device`."""
        if self.world_size > 1 and self.rank == source:
            header, tensors = _pack(item)
            dist.broadcast_object_list([header], src=source)
            for tensor in filter(Tensor.numel, tensors):
                dist.broadcast(_stage(tensor), src=source)
        elif self.world_size > 1:
            headers: list[Any] = [None]
            dist.broadcast_object_list(headers, src=source)
            tensors = []
            for buffer in headers[0].allocate_tensors():
                if buffer.numel():
                    dist.broadcast(buffer, src=source)
                tensors.append(buffer.to(device))
            item = _unpack(headers[0], tensors)
        return cast("Item", item)

    @torch.no_grad()
    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite tensors on the training device with rank 0's."""
        for tensor in tensors if self.world_size > 1 else ():
            dist.broadcast(tensor, src=0)

    def sum_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor with its sum over the ranks."""
        for tensor in tensors if self.world_size > 1 else ():
            dist.all_reduce(total := _stage(tensor))
            tensor.copy_(total)

    def synchronize(self) -> None:
        """Block until all ranks have called this."""
        self.broadcast(self.gather(None))


class _Header(NamedTuple):
    """An item's pickle without its tensors, and the tensors' shapes and dtypes."""

    content: bytes
    layouts: list[tuple[torch.Size, torch.dtype]]

    def allocate_tensors(self) -> Iterable[Tensor]:
        device = _get_backend_device()
        return (torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.layouts)


class _TensorPickler(pickle.Pickler):
    """Replaces each tensor with its index in `tensors`."""

    tensors: list[Tensor]

    def persistent_id(self, value: object) -> int | None:
        if type(value) is not Tensor:
            return None
        self.tensors.append(value.detach())
        return len(self.tensors) - 1


class _TensorUnpickler(pickle.Unpickler):
    tensors: list[Tensor]

    def persistent_load(self, index: int) -> Tensor:
        return self.tensors[index]


def _pack(item: object) -> tuple[_Header, list[Tensor]]:
    pickler = _TensorPickler(stream := io.BytesIO())
    pickler.tensors = []
    pickler.dump(item)
    layouts = [(tensor.shape, tensor.dtype) for tensor in pickler.tensors]
    return _Header(stream.getvalue(), layouts), pickler.tensors


def _unpack(header: _Header, tensors: list[Tensor]) -> Any:
    unpickler = _TensorUnpickler(io.BytesIO(header.content))
    unpickler.tensors = tensors
    return unpickler.load()


def _stage(tensor: Tensor) -> Tensor:
    return tensor.to(_get_backend_device()).contiguous()


def _get_backend_device() -> torch.device:
    # NCCL only moves tensors of the rank's own GPU.
    return torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")
