"""The selective scan against a loop, and the layout of the published checkpoint."""

import argparse

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from benchmarks.scan import create_scan_inputs, scan_sequentially
from datamodules import InputError
from encoders import BackboneSpec
from encoders.backbones.networks import load_network
from encoders.backbones.vmamba import CrossScan
from numerics import scan


@given(st.integers(1, 70), st.integers(1, 3), st.sampled_from([1, 5, 100]))
def test_scan_equals_a_loop_in_values_and_gradients(length, state_size, span):
    tensors = create_scan_inputs(length, 2, 3, state_size, torch.float64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "_CPU_SPAN_ELEMENTS", 1)
        patch.setattr(scan, "_MIN_SPAN", span)
        outputs = scan.run_selective_scan(*tensors), scan_sequentially(*tensors)
        weights = torch.randn_like(outputs[0])
        gradients = [torch.autograd.grad(output, tensors, weights) for output in outputs]
    assert_close(*outputs)
    assert_close(*gradients)


def test_a_long_sequence_with_fast_decay_does_not_overflow():
    inputs, step, *rest = create_scan_inputs(3136, 1, 2, 1, torch.float32)
    with torch.no_grad():
        assert_close(
            *(f(inputs, 100 * step, *rest) for f in (scan.run_selective_scan, scan_sequentially))
        )


@torch.no_grad()
def test_cross_scan_equals_four_sequential_scans():
    torch.manual_seed(0)
    layer, maps = CrossScan(4), torch.randn(1, 2, 3, 4)
    for parameter in layer.parameters():
        parameter.normal_(0, 0.5)
    inner = functional.silu(layer.conv2d(layer.in_proj(maps).permute(0, 3, 1, 2)))[0]
    rows = [(y, x) for y in range(2) for x in range(3)]
    columns = [(y, x) for x in range(3) for y in range(2)]
    merged = torch.zeros(2, 3, 8)
    for direction, positions in enumerate([rows, columns, rows[::-1], columns[::-1]]):
        state, channels = 0, slice(8 * direction, 8 * direction + 8)
        for y, x in positions:
            value = inner[:, y, x]
            low_rank, write, read = (layer.x_proj_weight[direction] @ value).split(1)
            step = functional.softplus(
                layer.dt_projs_weight[direction] @ low_rank + layer.dt_projs_bias[direction]
            )
            state = (-layer.A_logs[channels, 0].exp() * step).exp() * state + step * write * value
            merged[y, x] += read * state + layer.Ds[channels] * value
    assert_close(layer(maps)[0], layer.out_proj(layer.out_norm(merged)))


def create_published_state():
    """Return random tensors with the names and shapes of the authors' vssm_tiny_0230 model."""
    shapes = {"classifier.head.weight": (1000, 768), "classifier.norm.weight": (768,)}

    def add_layer(name, *shape):
        shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

    for name, shape in {"0": (48, 3, 3, 3), "2": (48,), "5": (96, 48, 3, 3), "7": (96,)}.items():
        add_layer(f"patch_embed.{name}", *shape)
    for stage, (width, depth) in enumerate(zip((96, 192, 384, 768), (2, 2, 5, 2), strict=True)):
        for block in (f"layers.{stage}.blocks.{n}" for n in range(depth)):
            layers = {"norm": (width,), "norm2": (width,), "op.out_norm": (2 * width,)}
            for name, shape in (
                layers | {"mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width)}
            ).items():
                add_layer(f"{block}.{name}", *shape)
            scan_shapes = {
                "x_proj_weight": (4, width // 16 + 2, 2 * width),
                "dt_projs_weight": (4, 2 * width, width // 16),
                "dt_projs_bias": (4, 2 * width),
                "A_logs": (8 * width, 1),
                "Ds": (8 * width,),
                "in_proj.weight": (2 * width, width),
                "conv2d.weight": (2 * width, 1, 3, 3),
                "out_proj.weight": (width, 2 * width),
            }
            shapes |= {f"{block}.op.{name}": shape for name, shape in scan_shapes.items()}
        if stage < 3:
            add_layer(f"layers.{stage}.downsample.1", 2 * width, width, 3, 3)
            add_layer(f"layers.{stage}.downsample.3", 2 * width)
    return {name: torch.rand(shape) for name, shape in shapes.items()}


def test_the_published_layout_loads_completely_or_not_at_all(tmp_path):
    state, path = create_published_state(), tmp_path / "vssm.pth"
    torch.save({"model": state, "epoch": 262, "args": argparse.Namespace(lr=1)}, path)
    for variant, unused_count in (("tiny_0230", 2), ("tiny", 20)):
        loaded = load_network(BackboneSpec(f"vmamba:{variant}", str(path))).module.state_dict()
        assert len(loaded) == len(state) - unused_count
        assert all(tensor.equal(state[name]) for name, tensor in loaded.items())
    del state["layers.1.blocks.0.op.Ds"]
    torch.save({"model": state}, path)
    with pytest.raises(InputError, match=r"layers\.1\.blocks\.0\.op\.Ds"):
        load_network(BackboneSpec("vmamba:tiny", str(path)))
    with pytest.raises(InputError, match="vssm_tiny_0230"):
        load_network(BackboneSpec("vmamba:tiny"))
