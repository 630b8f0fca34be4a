"""Grids, class tokens and default taps, against planted layouts and timm's own outputs."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import encoders
import ventralis
from benchmarks.families import TOLERANCE, compare_features, create_random_model
from datamodules import ArrayDataModule, InputError
from encoders.backbones import Backbone, BackboneSpec, Tap
from encoders.backbones.networks import Network, load_network
from encoders.trained.heads import copy_trunk

HIERA = "hiera_tiny_224", {"embed_dim": 8, "stages": (1, 1, 1, 1)}
SMALL_VIT = {"depth": 2, "img_size": 32}


class PlantedLayout(nn.Module):
    """Returns `maps` of side 4 after rearranging them, with as many channels as rows or cells."""

    def __init__(self, channel_count, axis_order, shift, token_names):
        super().__init__()
        self.conv = nn.Conv2d(3, channel_count, 2, stride=2)
        self.axis_order, self.shift, self.token_names = axis_order, shift, token_names
        for name in token_names:
            self.register_parameter(name, nn.Parameter(torch.randn(1, 1, channel_count)))

    def forward(self, inputs):
        maps = self.conv(inputs).roll(self.shift, 2)
        windows = maps.reshape(len(maps), -1, 2, 2, 2, 2).permute(0, *self.axis_order, 1)
        if not self.token_names:
            return windows.reshape(len(maps), 4, 4, -1)
        extra = [getattr(self, name).expand(len(maps), -1, -1) for name in self.token_names]
        return torch.cat([extra[0], windows.flatten(1, 4), *extra[1:]], 1)


def draw_pixels(size_px):
    return torch.from_numpy(
        np.random.RandomState(2).randint(0, 256, (2, size_px, size_px, 3), "u1")
    )


def load_backbone(monkeypatch, name, options, taps=(), **spec_options):
    """Load timm's `name` with the constructor's `options` and with no weight left at 0 or 1."""
    model = create_random_model(name, **options)
    with monkeypatch.context() as context:
        context.setattr(timm, "create_model", lambda *_, **__: model)
        spec = BackboneSpec(name, "untrained", options.get("img_size"), list(taps), **spec_options)
        return Backbone(spec, load_network(spec), "float32")


@settings(max_examples=25)
@given(
    st.sampled_from([2, 4, 16]),
    st.permutations([2, 3, 4, 5]),
    st.integers(0, 3),
    st.lists(st.sampled_from(["cls_token", "reg_token", "dist_token"]), unique=True),
)
def test_a_planted_layout_is_recovered(channel_count, axis_order, shift, token_names):
    module, pixels = PlantedLayout(channel_count, axis_order, shift, token_names), draw_pixels(8)
    network = Network(module, "", 8, trace_layouts=True)

    def compute_tap(pool):
        spec = BackboneSpec("planted", taps=[Tap("output", pool)])
        return Backbone(spec, network, "float32")(pixels)[0]

    assert_close(compute_tap("none"), module.conv(network.normalize_pixels(pixels)))
    if "cls_token" in token_names:
        assert_close(compute_tap("class"), module.cls_token[0].expand(2, -1))
    else:
        with pytest.raises(InputError, match="no class token"):
            compute_tap("class")


def test_a_padded_map_keeps_its_padding():
    network, pixels = Network(nn.ZeroPad2d(1), "", 8, trace_layouts=True), draw_pixels(8)
    backbone = Backbone(BackboneSpec("padded"), network, "float32")
    assert_close(backbone(pixels)[0], network.module(network.normalize_pixels(pixels)))


def test_an_operation_without_a_rule_leaves_no_grid():
    class SortedTokens(nn.Module):
        def forward(self, inputs):
            return inputs.flatten(2).sort().values.mT

    network = Network(SortedTokens(), "", 8, trace_layouts=True)
    with pytest.raises(InputError, match=r"'sorted' cannot be tapped .* use pool: none"):
        Backbone(BackboneSpec("sorted", taps=[Tap("output")]), network)


@pytest.mark.parametrize(
    ("name", "options", "layer"),
    [
        ("vit_wee_patch16_reg1_gap_256", SMALL_VIT, "blocks.1"),
        ("cait_xxs24_224", SMALL_VIT, "blocks.1"),  # Its class token joins after `blocks`.
        ("convit_tiny", SMALL_VIT | {"local_up_to_layer": 1}, "blocks.0"),
    ],
)
def test_a_layer_without_a_class_token_is_refused(monkeypatch, name, options, layer):
    with pytest.raises(InputError, match="no class token"):
        load_backbone(monkeypatch, name, options, [Tap(layer, "class")])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "layer", "norm"),
    [
        ("cait_xxs24_224", SMALL_VIT, "blocks_token_only.1", "norm"),
        ("xcit_nano_12_p16_224", SMALL_VIT, "cls_attn_blocks.1", "norm"),
        ("convit_tiny", SMALL_VIT | {"local_up_to_layer": 1}, "blocks.1", "norm"),
        ("deit_tiny_distilled_patch16_224", SMALL_VIT, "blocks.1", "norm"),
        ("tnt_s_patch16_224", SMALL_VIT, "blocks.1", "norm"),
        ("pit_ti_distilled_224", {"depth": [1, 1, 1]}, "transformers.2", "norm"),
        ("coat_lite_tiny", {"serial_depths": [1] * 4}, "serial_blocks4.0", "norm4"),
        ("volo_d1_224", {"img_size": 32}, "post_network.1", "norm"),
        ("crossvit_tiny_240", {"depth": [[1, 1, 0]]}, "blocks.0[1]", "norm.1"),
    ],
)
def test_the_class_token_is_the_one_that_the_head_reads(monkeypatch, name, options, layer, norm):
    backbone = load_backbone(monkeypatch, name, options, [Tap(layer, "class")])
    model, pixels = backbone.network.module, draw_pixels(backbone.image_px)
    tokens = model.forward_features(backbone.network.normalize_pixels(pixels))
    expected = (tokens[1] if isinstance(tokens, list) else tokens)[:, 0]
    assert_close(model.get_submodule(norm)(backbone(pixels)[0]), expected, atol=1e-4, rtol=0)


def test_hieras_inner_layers_are_in_raster_order_and_have_gradients(monkeypatch):
    backbone = load_backbone(monkeypatch, *HIERA, [Tap("blocks.1.mlp", "none")])
    trunk, pixels, outputs = copy_trunk(backbone), draw_pixels(224), []
    trunk.blocks[1].mlp.register_forward_hook(lambda *arguments: outputs.append(arguments[2]))
    (actual,) = backbone.run_module(trunk, pixels)
    expected = trunk.reroll(outputs[0], 1).permute(0, 3, 1, 2)
    assert_close(actual, expected)
    weights, parameter = torch.randn_like(actual), trunk.patch_embed.proj.weight
    compute_gradient = partial(torch.autograd.grad, inputs=parameter, retain_graph=True)
    assert_close(*(compute_gradient((maps * weights).sum()) for maps in (actual, expected)))


def test_a_trunk_runs_the_branches_that_precede_its_tap_without_storing_them(monkeypatch):
    backbone = load_backbone(monkeypatch, "test_resnet", {}, [Tap("layer2.0.downsample")])
    trunk, pixels = copy_trunk(backbone), draw_pixels(backbone.image_px)
    assert "layer2.0.conv1.weight" not in trunk.state_dict()
    assert_close(backbone.run_module(trunk, pixels), backbone(pixels), atol=1e-4, rtol=0)


def test_a_mixers_transposed_layer_is_not_taken_for_a_grid(monkeypatch):
    options = {"img_size": 32}
    with pytest.raises(InputError, match=r"do not form a grid.* main layers are blocks\.0"):
        load_backbone(
            monkeypatch, "gmlp_ti16_224", options, [Tap("blocks.0.mlp_channels.gate.proj")]
        )


def test_attention_scores_that_pass_a_convolution_do_not_become_the_grid(monkeypatch):
    layer = "stages.3.blocks.0.token_mixer"
    options = {"depths": (1, 1, 1, 1), "num_vit": 1, "mlp_ratios": 1}
    backbone = load_backbone(monkeypatch, "efficientformerv2_s0", options, [Tap(layer, "none")])
    assert backbone.shapes == [(176, 7, 7)]
    assert not backbone.has_traced_layout


def test_keep_aspect_reads_tokens_on_the_images_own_grid():
    spec = BackboneSpec("test_vit", "untrained", 64, keep_aspect=True)
    backbone, pixels = Backbone(spec, load_network(spec), "float32"), draw_pixels(128)[:, :32]
    inputs = backbone.network.normalize_pixels(pixels)
    expected = backbone.network.module.forward_intermediates(inputs, 4, intermediates_only=True)
    assert_close(backbone(pixels), expected)


def test_a_checkpoint_keeps_the_misread_features_that_it_was_fitted_on(monkeypatch, tmp_path):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, **HIERA[1]))
    torch.save(timm.create_model(HIERA[0]).state_dict(), tmp_path / "weights.pt")
    spec = BackboneSpec(HIERA[0], tmp_path / "weights.pt", taps=[Tap("blocks.0")])
    random = np.random.RandomState(0)
    images = random.randint(0, 256, (20, 8, 8, 3), "u1")
    data = ArrayDataModule(images[:, :4, :4].mean((1, 2)), images=images)
    predictions = {}
    for is_traced in (True, False):
        model = encoders.RidgeEncoder([spec], precision="float32")
        model.pipeline.trace_layouts = is_traced
        ventralis.fit(model, data, tmp_path / str(is_traced))
        predictions[is_traced] = ventralis.predict(model, images).to_numpy()
    assert not np.allclose(predictions[True], predictions[False], atol=0.01)
    traced_model = ventralis.load(tmp_path / "True")
    with pytest.warns(UserWarning, match="misread .* hiera_tiny_224"):
        untraced_model = ventralis.load(tmp_path / "False")
    for is_traced, model in [(True, traced_model), (False, untraced_model)]:
        assert_close(ventralis.predict(model, images).to_numpy(), predictions[is_traced])
    blend = encoders.Blend([tmp_path / "True", tmp_path / "False"])  # Their specs are equal.
    with pytest.warns(UserWarning, match="misread"):
        ventralis.fit(blend, data)
    for member, expected in zip(blend.encoders, predictions.values(), strict=True):
        assert_close(member.predict(images).to_numpy(), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "coat_lite_tiny",  # A class token per stage, and stages that never run
        "crossvit_tiny_240",  # Two branches in one tuple
        "deit_tiny_distilled_patch16_224",
        "efficientvim_m1",
        "hiera_tiny_224",
        "hrnet_w18_small",
        "levit_128s",
        "mambaout_femto",
        "mvitv2_tiny",
        "pit_ti_distilled_224",
        "tnt_s_patch16_224",  # Patches pass a convolution as a batch.
        "twins_svt_small",
        "xcit_nano_12_p16_224",
    ],
)
def test_default_taps_equal_timms_intermediates(name, tmp_path):
    assert compare_features(name, tmp_path)[1] <= TOLERANCE
