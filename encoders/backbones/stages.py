"""A network's stages, from which its default taps are selected."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor, nn

from encoders.backbones.layout import find_grid
from encoders.backbones.networks import Network
from encoders.backbones.tapping import OUTPUT, TracedTensor, visit_layers

# Relative to a map's norm. The library's two code paths may round differently.
_MATCH_TOLERANCE = 1e-4
# An output has at most this many tokens besides its grid.
_MAX_EXTRA_TOKENS = 16


def find_stages(network: Network, inputs: Tensor) -> list[str]:
    """Return the layers that compute the library's own intermediate maps of `inputs`, one image.

    A library may list a stage under the name of a container that never runs, or of nothing. So
    the layers are found by value, and `network.stages` only decide between equal outputs.
    """
    if network.compute_stage_maps is None:
        return network.stages
    targets = network.compute_stage_maps(inputs.clone())
    # Per target: (rank, submodule, call number, item suffix) of each output that equals it
    matches: list[list[tuple[tuple[float, ...], str, int, str]]] = [[] for _ in targets]
    call_counts: Counter[str] = Counter()

    def compare_output(name: str, items: list[TracedTensor]) -> None:
        call_counts[name] += 1
        for item, traced in enumerate(items):
            for index, error in _compare_maps(traced, targets).items():
                listed = network.stages[index : index + 1]  # A wrapper may omit its prefix.
                is_listed = any(f".{name}".endswith(f".{stage}") for stage in listed)
                # A block that is initialized as the identity repeats its predecessor's output.
                rank = not is_listed, error, name.count("."), -call_counts.total()
                matches[index].append((rank, name, call_counts[name], f"[{item}]" if item else ""))

    names = [
        name
        for name, module in network.module.named_modules()
        if name in network.stages or not isinstance(module, nn.Identity | nn.Dropout)
    ]
    visit_layers(network.module, names, inputs, compare_output, trace_positions=True)
    return [
        (name or OUTPUT) + (f"#{call}" if call_counts[name] > 1 else "") + suffix
        for _, name, call, suffix in map(min, filter(None, matches))
    ]


def _compare_maps(traced: TracedTensor, targets: Sequence[Tensor]) -> dict[int, float]:
    """Return the error of `traced` for each of `targets` that it equals, by index."""
    output = traced.values
    indices = [
        index
        for index, maps in enumerate(targets)
        if maps.shape[1] in output.shape
        and 0 <= output.numel() - maps.numel() <= _MAX_EXTRA_TOKENS * maps.shape[1]
    ]
    if not indices or (layout := find_grid(traced.labels)) is None:
        return {}
    maps, errors = layout.read_maps(output), {}
    for index in indices:
        target = targets[index]
        # The first channel rules out most pairs, and takes a fraction of the time.
        if maps.shape == target.shape and _compute_error(maps[:, 0], target[:, 0]) < 1e-2:
            errors[index] = _compute_error(maps, target)
    return {index: error for index, error in errors.items() if error <= _MATCH_TOLERANCE}


def _compute_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative error, in float64 because untrained features may be tiny or huge."""
    return float((actual - expected).double().norm() / expected.double().norm().clamp(1e-300))
