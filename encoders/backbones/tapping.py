"""Reading several layers' outputs from one forward pass."""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from encoders.backbones.positions import PositionTracer

OUTPUT = "output"


class LayerName(NamedTuple):
    """A submodule's name, the 1-based number of its call, and the index in its output tuple."""

    module: str
    call: int | None
    item: int | None


class TracedTensor(NamedTuple):
    """A layer's output for one image, and its labels from `PositionTracer`."""

    values: Tensor
    labels: Tensor


def parse_layer(layer: str) -> LayerName:
    """Split `name#2[1]`, in which both suffixes are optional."""
    name, call, item = re.findall(r"(?s)^(.*?)(?:#(\d+))?(?:\[(\d+)\])?$", layer)[0]
    return LayerName(
        "" if name == OUTPUT else name, int(call) if call else None, int(item) if item else None
    )


class _AllTapsRead(BaseException):
    """Ends a forward pass at the deepest tap."""


class TappedModule(ExitStack):
    """Returns some layers' outputs of a module. It is thread-safe if the module is.

    Args:
        module: It keeps its hooks, unless this object is used in a `with` statement.
        layers: Names in the format of `parse_layer`.
        transform: Maps (index in `layers`, the layer's tensors, module input) to a tensor.
    """

    def __init__(
        self,
        module: nn.Module,
        layers: Sequence[str],
        transform: Callable[[int, list[Tensor], Tensor], Tensor],
    ) -> None:
        super().__init__()
        self.module, self._transform, self._layer_count = module, transform, len(layers)
        self._local = threading.local()
        self._indices: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
        for index, (name, call, _) in enumerate(map(parse_layer, layers)):
            self._indices[name, call or 1].append(index)
        for name in {name for name, _ in self._indices}:
            hook = partial(self._record_output, name)
            self.enter_context(module.get_submodule(name).register_forward_hook(hook))

    def __call__(self, inputs: Tensor) -> list[Tensor]:
        """Run the module up to the deepest tap."""
        outputs: dict[int, Tensor] = {}
        self._local.outputs, self._local.calls, self._local.inputs = outputs, Counter(), inputs
        with suppress(_AllTapsRead):
            self.module(inputs)
        del self._local.inputs
        return [outputs.pop(index) for index in range(self._layer_count)]

    def _record_output(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        state = self._local
        if not hasattr(state, "inputs"):  # Another thread's `TappedModule` runs the same module.
            return
        state.calls[name] += 1
        for index in self._indices.get((name, state.calls[name]), ()):
            state.outputs[index] = self._transform(index, _list_tensors(output), state.inputs)
        if len(state.outputs) == self._layer_count:
            raise _AllTapsRead


def visit_layers(
    module: nn.Module,
    names: Iterable[str],
    inputs: Tensor,
    visit: Callable[[str, list[TracedTensor]], None],
    trace_positions: bool,
) -> None:
    """Call `visit(name, tensors)` after each call of the named submodules in one complete pass."""
    tracer = PositionTracer(module, inputs)

    def visit_output(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        with _disable_current_modes():
            visit(name, [TracedTensor(x, tracer.get_labels(x)) for x in _list_tensors(output)])

    with ExitStack() as stack:
        for name in dict.fromkeys(names):
            hook = partial(visit_output, name)
            stack.enter_context(module.get_submodule(name).register_forward_hook(hook))
        if trace_positions:
            stack.enter_context(tracer)
        module(inputs)


def trace_layers(
    module: nn.Module, names: Sequence[str], inputs: Tensor, trace_positions: bool
) -> dict[str, list[list[TracedTensor]]]:
    """Return copies of the named submodules' tensors, per call in one complete forward pass."""
    calls: dict[str, list[list[TracedTensor]]] = {name: [] for name in names}

    def record_call(name: str, items: list[TracedTensor]) -> None:
        calls[name].append([TracedTensor(values.clone(), labels) for values, labels in items])

    visit_layers(module, names, inputs, record_call, trace_positions)
    return calls


def select_call(calls: list[list[TracedTensor]], layer: str) -> list[TracedTensor]:
    """Return the tensors of the call that `layer` names, or raise ValueError."""
    (_, call, item), call_count = parse_layer(layer), len(calls)
    if not calls:
        raise ValueError("the network never calls that submodule")
    if call_count > 1 if call is None else not 1 <= call <= call_count:
        raise ValueError(f"it runs {call_count} times, so end its name in #1 to #{call_count}")
    items = calls[(call or 1) - 1]
    if not items:
        raise ValueError("it returns neither a tensor nor a tuple of tensors")
    if (item or 0) >= len(items):
        raise ValueError(f"its last tensor is [{len(items) - 1}]")
    return items


def _list_tensors(output: Any) -> list[Tensor]:
    """Return the tensors of a layer that may have several, such as attention."""
    leaves = tree_leaves(output) if isinstance(output, tuple | list) else [output]
    return list(filter(torch.is_tensor, leaves))
