"""A user's `nn.Module` as a backbone: its private copy, its cache key and its fingerprint."""

import copy
import hashlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from datamodules.errors import InputError
from encoders.backbones.networks import IMAGENET_SIZE_PX, PIXELS, Network, hash_weights
from encoders.backbones.preprocessing import resolve_size_px
from encoders.backbones.spec import MODULE, UNTRAINED, BackboneSpec, ModuleFingerprint

# Relative differences below this are attributed to floating-point rounding.
MODULE_TOLERANCE = 1e-3
_PROJECTION_COUNT = 4


def load_user_module(spec: BackboneSpec) -> Network:
    """Copy `spec.module` to the CPU in float32. The original is never called or modified."""
    if spec.module is None:
        raise InputError(
            f"The backbone '{spec.name}' is a Python module, whose code a checkpoint does not "
            f"store. Supply it again: ventralis.load(run_dir, modules={{'{spec.name}': module}})."
        )
    if spec.weights not in (MODULE, UNTRAINED) or spec.name == PIXELS:
        raise InputError(
            f"With a module, name cannot be '{PIXELS}' and weights must be unset or '{UNTRAINED}', "
            f"but they are '{spec.name}' and '{spec.weights}'. Load weights into the module itself."
        )
    # deepcopy rejects attributes with an autograd history, such as stored activations.
    attributes = tree_leaves([vars(child) for child in spec.module.modules()])
    memo = {id(x): x.detach().clone() for x in attributes if isinstance(x, Tensor) and x.grad_fn}
    module = copy.deepcopy(spec.module, memo).cpu().float()
    if isinstance(module, torch.jit.ScriptModule):  # It rejects hooks, so only `output` is tapped.
        module = nn.Sequential(module)
    config = getattr(module, "pretrained_cfg", None) or {}  # timm's preprocessing
    return Network(
        module,
        hash_weights(module),
        resolve_size_px(spec, config.get("input_size", [IMAGENET_SIZE_PX] * 2)),
        tuple(config.get("mean", Network.mean)),
        tuple(config.get("std", Network.std)),
        prefix_token_count=getattr(module, "num_prefix_tokens", 0),
        channels_last=getattr(module, "output_fmt", "") == "NHWC",
        is_user_module=True,
        interpolation=config.get("interpolation", Network.interpolation),
        crop=config.get("crop_pct", Network.crop),
        crop_mode=config.get("crop_mode"),
        trace_layouts=True,
    )


def hash_computation(module: nn.Module, inputs: Tensor) -> str:
    """Return a SHA-256 of what `module` computes, which also depends on the library versions.

    The operations that run on `inputs` cover closures, globals and hooks. The bytecode, scalar
    attributes and tensors of each submodule cover the branches that `inputs` does not take.
    """
    records: list[object] = []
    for name, child in module.named_modules():
        members = [vars(base) for base in type(child).__mro__ if base is not nn.Module]
        functions = [item for scope in (vars(child), *members) for item in scope.values()]
        records += [
            name,
            *(_describe_code(f.__code__) for f in functions if type(f) is FunctionType),
        ]
        records += [item for item in vars(child).items() if isinstance(item[1], int | float | str)]
    recorder = _OperationRecorder(records)
    records += map(recorder.identify_value, (*module.parameters(), *module.buffers()))

    def record_output(_module: nn.Module, _inputs: Any, output: Any) -> None:
        tensors = filter(torch.is_tensor, tree_leaves(output))
        records.append([recorder.identify_value(tensor) for tensor in tensors])

    with ExitStack() as stack:
        for child in module.modules():
            if not isinstance(child, torch.jit.ScriptModule):
                stack.enter_context(child.register_forward_hook(record_output))
        with recorder:
            module(inputs)
    return hashlib.sha256(repr(records).encode()).hexdigest()


def fingerprint_module(
    spec: BackboneSpec, network: Network, outputs: Mapping[str, Tensor]
) -> ModuleFingerprint:
    """Fingerprint a module from its probe `outputs` per layer; raise if `spec` has another one."""
    saved = spec.module_fingerprint or ModuleFingerprint(network.weights_digest, {})
    fix = "Supply the module that the model was fitted with."
    if saved.weights_sha256 != network.weights_digest:
        raise InputError(
            f"The module '{spec.name}' has other weights than at the time of the fit: SHA-256 "
            f"{network.weights_digest[:12]}, expected {saved.weights_sha256[:12]}. {fix}"
        )
    projections = {}
    for layer, output in outputs.items():
        # NumPy guarantees that RandomState's stream is the same in every version.
        directions = np.random.RandomState(0).standard_normal((_PROJECTION_COUNT, output.numel()))
        actual = directions @ output.double().flatten().numpy()
        # Saved values are kept, so that the settings do not change with rounding.
        projections[layer] = expected = saved.projections.get(layer, actual.tolist())
        if np.linalg.norm(actual - expected) > MODULE_TOLERANCE * np.linalg.norm(expected):
            raise InputError(
                f"Layer '{layer}' of the module '{spec.name}' computes other features than at the "
                f"time of the fit, from the same weights: its code or preprocessing differs. {fix}"
            )
    return ModuleFingerprint(network.weights_digest, projections)


class _OperationRecorder(TorchDispatchMode):
    """Appends each ATen operation to `records`, with its constants and its data dependencies."""

    def __init__(self, records: list[object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._records, self._identifiers = records, WeakIdKeyDictionary()

    def identify_value(self, value: object) -> object:
        """Return the operation that produced a tensor, or else a hash of its contents."""
        if not isinstance(value, Tensor):
            return value
        if value not in self._identifiers:
            content = value.detach().to_dense().flatten().clone().view(torch.uint8).numpy().data
            self._identifiers[value] = value.shape, value.dtype, hashlib.sha256(content).digest()
        return self._identifiers[value]

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._records.append((str(func), tree_map(self.identify_value, (args, kwargs))))
        result = func(*args, **(kwargs or {}))
        for index, output in enumerate(tree_leaves(result)):
            if isinstance(output, Tensor):
                self._identifiers[output] = len(self._records), index
        return result


def _describe_code(code: object) -> object:
    """Return bytecode and constants without file names, line numbers or set order."""
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [_describe_code(value) for value in code.co_consts]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code
