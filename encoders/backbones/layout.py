"""Where a layer's output has its channels, its grid cells and its class token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isqrt

import torch
from torch import Tensor

from encoders.backbones.networks import Network
from encoders.backbones.positions import CLASS_LABEL, ROW_STEP
from encoders.backbones.spec import Tap
from encoders.backbones.tapping import TracedTensor, parse_layer


@dataclass(frozen=True)
class Layout:
    """How a tap reads a layer's output. The axes besides image and channel enumerate its tokens.

    Attributes:
        item: The index of the tensor in a layer's tuple.
        channel_axis: Of a tensor whose first axis is the image.
        row_count: Of the grid, at the network's `size_px`; 0 if no grid is read.
        first_token: The index of the grid's first cell, or of the class token that is read.
        order: Each cell's token, unless the tokens from `first_token` on are in raster order.
        has_steps: Whether a time axis precedes the image axis.
    """

    item: int = 0
    channel_axis: int = 1
    row_count: int = 0
    first_token: int = 0
    order: tuple[int, ...] = ()
    has_steps: bool = False

    def read_maps(self, output: Tensor, height_ratio: float = 1) -> Tensor:
        """Return (n, channels, rows, columns), for images of `height_ratio` times `size_px`."""
        output = output.movedim(self.channel_axis, 1)
        if output.ndim == 4 and not self.order:
            return output
        cells = output.flatten(2)[:, :, list(self.order) or slice(self.first_token, None)]
        return torch.unflatten(cells, 2, (round(self.row_count * height_ratio), -1))


def find_layout(items: Sequence[TracedTensor], tap: Tap, network: Network) -> Layout:
    """Return the layout of `tap` in one image's output `items`, or raise ValueError."""
    if not network.trace_layouts:
        return infer_layout(items, tap, network)
    if not network.is_user_module or hasattr(network.module, "pretrained_cfg"):
        return _trace_layout(items, tap)
    # The manual assigns the axes of a user's own code, so tracing only corrects a grid.
    layout = infer_layout(items, tap, network)
    if layout.row_count > 1 and (grid := find_grid(items[layout.item].labels)):
        return layout if layout.has_steps else replace(grid, item=layout.item)
    return layout


def infer_layout(items: Sequence[TracedTensor], tap: Tap, network: Network) -> Layout:
    """Return the layout that the shape and the attributes of `network` imply, or raise."""
    item = parse_layer(tap.layer).item or 0
    output = items[item].values
    has_steps = output.ndim == 5
    shape = output.shape[has_steps:]
    _check_image_axis(shape)
    layout = Layout(item, has_steps=has_steps)
    if len(shape) == 3:
        layout = replace(layout, channel_axis=2)
        # Layers that precede the concatenation of the class token have no prefix.
        for prefix_count in (network.prefix_token_count, 0):
            cell_count = shape[1] - prefix_count
            if cell_count > 0 and isqrt(cell_count) ** 2 == cell_count:
                layout = replace(layout, row_count=isqrt(cell_count), first_token=prefix_count)
                break
    elif len(shape) == 4:
        is_last = shape[1] == shape[2] and (shape[2] != shape[3] or network.channels_last)
        layout = replace(layout, channel_axis=3 if is_last else 1, row_count=shape[2])
    if tap.pool != "class":
        return _check_grid(layout, shape, tap)
    if not layout.first_token:
        raise ValueError("it has no class token")
    return replace(layout, row_count=0, first_token=0)


def find_grid(labels: Tensor) -> Layout | None:
    """Return the layout of one image's `labels`, if they have each cell of a square grid once."""
    if labels.ndim < 3 or len(labels) != 1:
        return None
    # A wrong channel axis merges cells or repeats them.
    grids = [_find_cells(labels, axis) for axis in range(1, labels.ndim)]
    layout = max(filter(None, grids), key=lambda grid: len(grid.order), default=None)
    if layout is None:
        return None
    order, token_shape = layout.order, labels.select(layout.channel_axis, 0).shape[1:]
    side = token_shape[-1]
    if len(token_shape) == 1 and order == tuple(range(order[0], side)):
        return replace(layout, first_token=order[0], order=())
    has_own_rows = len({token // side for token in order}) == layout.row_count
    if token_shape == (side, side) and has_own_rows and order == tuple(sorted(order)):
        return replace(layout, row_count=side, order=())  # A map, with its padding if it has any
    return layout


def _find_cells(labels: Tensor, channel_axis: int) -> Layout | None:
    if labels.numel() > labels.shape[channel_axis] * 2 and _has_repeated_cells(
        labels, channel_axis
    ):
        return None
    tokens = labels.amax(channel_axis).flatten()
    cells, order = tokens.sort()
    cells, order = cells[cells >= ROW_STEP], order[cells >= ROW_STEP]
    row_count, column_count = len((cells // ROW_STEP).unique()), len((cells % ROW_STEP).unique())
    is_complete = 0 < len(cells) == len(cells.unique()) == row_count * column_count
    if not is_complete or row_count != column_count:
        return None
    return Layout(0, channel_axis, row_count, order=tuple(order.tolist()))


def _has_repeated_cells(labels: Tensor, channel_axis: int) -> bool:
    """Return whether another axis is a broadcast, which saves sorting its many labels."""
    axes = set(range(labels.ndim)) - {channel_axis}
    return any(labels.shape[axis] > 1 and not labels.stride(axis) for axis in axes)


def _trace_layout(items: Sequence[TracedTensor], tap: Tap) -> Layout:
    """Read the item that `tap` names, or else the first one that has what it pools."""
    named_item = parse_layer(tap.layer).item
    errors = []
    for item in range(len(items)) if named_item is None else [named_item]:
        try:
            return replace(_trace_item_layout(items[item].labels, tap), item=item)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _trace_item_layout(labels: Tensor, tap: Tap) -> Layout:
    shape = labels.shape
    _check_image_axis(shape)
    if tap.pool == "class":
        is_class = (labels[0] == CLASS_LABEL).all(-1)
        if len(shape) != 3 or not is_class.any():
            raise ValueError("it has no class token")
        return Layout(channel_axis=2, first_token=int(is_class.nonzero()[0]))
    if len(shape) in (3, 4) and shape.numel() == shape[-1]:  # One cell, such as a global average
        return Layout(channel_axis=len(shape) - 1, row_count=1)
    if len(shape) == 4 and shape.numel() == shape[1]:
        return Layout(row_count=1)
    return _check_grid(find_grid(labels) or Layout(0, 2 if len(shape) == 3 else 1), shape, tap)


def _check_image_axis(shape: torch.Size) -> None:
    if len(shape) < 2 or shape[0] != 1:
        raise ValueError(f"its output for one image has shape {tuple(shape)}, not (1, ...)")


def _check_grid(layout: Layout, shape: torch.Size, tap: Tap) -> Layout:
    if len(shape) > 2 and not layout.row_count and tap.pool != "none":
        token_count = shape.numel() // shape[layout.channel_axis]
        raise ValueError(f"its {token_count} tokens do not form a grid; use pool: none")
    return layout
