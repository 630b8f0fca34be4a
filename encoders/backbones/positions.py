"""Tracing which image position each value in a network belongs to.

Shapes cannot tell channels from rows, or patches in raster order from patches in windows. So each
tensor that depends on the image gets a tensor of labels with the same shape. Operations that move
values move the labels alike, and an operation without a rule here erases them.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_max_pool2d
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

# A grid cell's label is (row + 1) * ROW_STEP + column, which float32 holds exactly. 0 is no label.
ROW_STEP = 2048
CLASS_LABEL = 0.5
_CLASS_PARAMETER = re.compile(r"(^|\.)(cls_token_?\d*|class_token|class_embedding)$")

# Names of ATen operations, without leading and trailing underscores
_RESHAPES = re.compile(r"view|unsafe_view|reshape_alias")
_MOVES = re.compile(
    r"t|transpose|permute|expand|repeat|(un)?squeeze|select|slice|(unsafe_)?split(_with_sizes)?"
    r"|unbind|cat|stack|roll|flip|unfold|im2col|pixel_(un)?shuffle|channel_shuffle|\w+_pad_?.d"
)
_ELEMENTWISE = re.compile(
    r"alias|detach|clone|copy|to_copy|masked_fill|hardswish|hardsigmoid|hardtanh|gelu|silu|mish"
    r"|\w*elu|prelu_kernel|softplus|\w*softmax|\w*(batch|layer|group|rms)_norm\w*"
)
_REDUCTIONS = re.compile(r"mean|sum|amax|amin|max|min|var|std|var_mean|std_mean")
_PRODUCTS = re.compile(r"mm|bmm|addmm|baddbmm")
_SEQUENCE_LAYERS = re.compile(
    r"scaled_dot_product\w+|native_multi_head_attention|transformer_encoder\w+|mkldnn_rnn_layer"
)
_FILTERS = re.compile(r"convolution|\w+_pool2d\w*|upsample_\w+2d\w*|col2im")


class _Labels(NamedTuple):
    """A label per value of a tensor, and an upper bound of the number of distinct labels."""

    values: Tensor
    label_count: int


class PositionTracer(TorchDispatchMode):
    """Labels the tensors that `module` computes from `inputs`, one (1, 3, height, width) image."""

    def __init__(self, module: nn.Module, inputs: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._labels = WeakIdKeyDictionary()
        self._labels[inputs] = _create_grid(inputs)
        for name, parameter in module.named_parameters():
            if _CLASS_PARAMETER.search(name):
                self._labels[parameter] = _Labels(_fill_labels(parameter, CLASS_LABEL), 1)

    def get_labels(self, tensor: Tensor) -> Tensor:
        """Return the label of each value of `tensor`."""
        return self._get_entry(tensor).values

    def _get_entry(self, tensor: Tensor) -> _Labels:
        labels: _Labels | None = self._labels.get(tensor)
        if labels is None or labels.values.shape != tensor.shape:
            return _Labels(_fill_labels(tensor, 0), 0)
        return labels

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        sources = [x for x in tree_leaves(args) if isinstance(x, Tensor) and x in self._labels]
        outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor)] if sources else []
        if not outputs:
            return result
        name = func.overloadpacket.__name__.strip("_")
        if _MOVES.fullmatch(name) and not func._schema.is_mutable:
            moved = func(*tree_map_only(Tensor, self.get_labels, args), **(kwargs or {}))
            label_count = max(self._get_entry(source).label_count for source in sources)
            for output, values in zip(outputs, tree_leaves(moved), strict=True):
                self._labels[output] = _Labels(values, label_count)
        else:
            values, label_count = self._compute_labels(func, name, args, sources, outputs[0])
            self._labels[outputs[0]] = _Labels(values.expand(outputs[0].shape), label_count)
        return result

    def _compute_labels(
        self, func: Callable[..., Any], name: str, args: Any, sources: list[Tensor], output: Tensor
    ) -> _Labels:
        """Return labels that broadcast to the shape of `output`."""
        first = self._get_entry(sources[0])
        if _RESHAPES.fullmatch(name) and first.values.numel() == output.numel():
            return _Labels(first.values.reshape(output.shape), first.label_count)
        if _ELEMENTWISE.fullmatch(name) or torch.Tag.pointwise in func.tags:  # type: ignore[attr-defined]
            # The residual stream outranks a gate that is broadcast, and a branch that lost labels.
            return max(
                map(self._get_entry, sources),
                key=lambda labels: (labels.values.shape == output.shape, labels.label_count),
            )
        if _PRODUCTS.fullmatch(name):
            return _multiply_labels(*map(self.get_labels, args[-2:]))
        if _SEQUENCE_LAYERS.fullmatch(name):  # An output belongs to its query or step.
            return _reduce_labels(self.get_labels(args[0]), -1)
        if _REDUCTIONS.fullmatch(name) and len(args) > 1 and args[1] not in (None, []):
            values, label_count = _reduce_labels(first.values, args[1])
            return _Labels(values.reshape(output.shape), label_count)
        if _FILTERS.fullmatch(name):
            plane = _reduce_labels(first.values, 1)
            # A 1 x 1 kernel implies no grid: some networks apply one to attention scores.
            is_pointwise = name == "convolution" and args[1].shape[2:].numel() == 1
            keeps_cells = is_pointwise or plane.label_count == plane.values.numel()
            if keeps_cells and first.values.shape[2:] == output.shape[2:]:
                return plane
            if output.ndim == 4 and len(output) == 1:
                return _create_grid(output)
            if plane.values.ndim == output.ndim == 4:  # A batch of the image's windows or heads
                return _reduce_labels(adaptive_max_pool2d(plane.values, output.shape[2:]), 1)
        return _Labels(_fill_labels(output, 0), 0)


def _fill_labels(tensor: Tensor, label: float) -> Tensor:
    return torch.tensor(label, dtype=torch.float32).expand(tensor.shape)


def _create_grid(maps: Tensor) -> _Labels:
    """Label (1, channels, rows, columns) `maps` in raster order."""
    rows, columns = (torch.arange(size, dtype=torch.float32) for size in maps.shape[2:])
    values = (rows[:, None] + 1) * ROW_STEP + columns
    return _Labels(values.expand(maps.shape), values.numel())


def _multiply_labels(left: Tensor, right: Tensor) -> _Labels:
    """Label a matrix product by the rows of `left`, unless only `right` keeps its cells apart."""
    rows, columns = _reduce_labels(left, -1), _reduce_labels(right, -2)
    if rows.label_count and columns.label_count and (left != rows.values).any():
        return rows if (right != columns.values).any() else columns
    return rows if rows.label_count else columns


def _reduce_labels(values: Tensor, axes: int | list[int]) -> _Labels:
    """Label each group that `axes` merge by its last cell. A merge of all cells has no label."""
    for axis in [axes] if isinstance(axes, int) else axes:
        if values.stride(axis) == 0:  # The labels are constant along it.
            values = values.narrow(axis, 0, 1)
    reduced = values.amax(axes, keepdim=True)
    label_count = int(reduced.unique().count_nonzero())
    if label_count == 1 and values.amin() != values.amax():
        return _Labels(_fill_labels(reduced, 0), 0)
    return _Labels(reduced, label_count)
