"""Any nn.Module as a backbone."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from jsonargparse import ArgumentError, ArgumentParser
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d, dropout
from torch.testing import assert_close

from datamodules import InputError
from encoders import RidgeEncoder
from encoders.backbones import Backbone, BackboneSpec, Tap, as_backbone_spec
from encoders.backbones.networks import NETWORK_LOADERS, Network, hash_weights, load_network
from encoders.plain_settings import check_plain_settings

PIXELS = torch.randint(256, (5, 8, 8, 3), generator=torch.Generator().manual_seed(0)).byte()
INPUTS = PIXELS.permute(0, 3, 1, 2).contiguous() / 255


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


class Threshold(nn.Module):
    """`scale` affects only very dark images, so no probe image reveals it."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, inputs):
        return torch.stack([x * self.scale if x.max() < 0.01 else x for x in inputs])


class Accumulator(nn.Module):
    """Resets its state after the layer `sum`, where a tapped pass ends."""

    def __init__(self):
        super().__init__()
        self.sum, self.total = nn.Identity(), 0

    def forward(self, inputs):
        self.total = self.total + inputs
        output, self.total = self.sum(self.total), 0
        return output


def create_network(activation=nn.ReLU):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), activation(), nn.Dropout())


def load_backbone(module, **settings):
    spec = BackboneSpec("mine", module=module, **{"size_px": 8, "mean": 0, "std": 1, **settings})
    return Backbone(spec, load_network(spec), "float32")


def get_cache_key(module):
    backbone = load_backbone(module)
    return backbone.get_tap_fingerprint(backbone.spec.taps[0])


def test_taps_equal_the_layers_in_eval_mode_and_the_original_is_unchanged():
    network = create_network().double()
    network.activation = network(INPUTS.double())  # A non-leaf tensor, which deepcopy rejects
    state = copy.deepcopy(network.state_dict())
    backbone = load_backbone(network, taps=["0", {"layer": "output", "pool": "none"}])
    actual = backbone(PIXELS)
    assert all(layer.training and not layer._forward_hooks for layer in network.modules())
    assert all(parameter.requires_grad for parameter in network.parameters())
    assert_close(network.state_dict(), state, rtol=0, atol=0)
    network.float().eval()
    assert_close(actual, [adaptive_avg_pool2d(network[0](INPUTS), 3), network(INPUTS)])


def test_normalization_defaults_to_timms_config_or_imagenet():
    spec = as_backbone_spec(Function(lambda inputs: inputs.view(len(inputs), -1)))
    assert (spec.name, load_network(spec).size_px) == ("Function", 224)
    (actual,) = load_backbone(spec.module, mean=None, std=None)(PIXELS)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    assert_close(actual, ((INPUTS - mean) / std).flatten(1))
    network = load_network(as_backbone_spec(timm.create_model("test_vit")))
    assert (network.size_px, network.std, network.prefix_token_count) == (160, (0.5,) * 3, 1)
    assert load_network(BackboneSpec("pixels", mean=np.array([0, 0.5, 1]))).mean == (0, 0.5, 1)


def test_tokens_without_a_grid_are_kept_but_not_pooled():
    module = Function(lambda inputs: inputs.flatten(2))
    assert_close(load_backbone(module)(PIXELS)[0], INPUTS.flatten(2).mT)
    with pytest.raises(InputError, match="3 tokens do not form a grid"):
        load_backbone(module, taps=["output"])


def test_a_traced_module_gives_its_output():
    network = create_network().eval()
    assert_close(load_backbone(torch.jit.trace(network, INPUTS))(PIXELS)[0], network(INPUTS))


def test_modules_that_compute_different_features_have_different_cache_keys():
    def create_closure(factor):
        return Function(lambda inputs: inputs * factor)

    trained, recalibrated, hooked = (create_network() for _ in range(3))
    trained[0].bias.data += 1e-6
    recalibrated(INPUTS)
    hooked[0].register_forward_hook(lambda *call: call[2].clamp(max=100))
    modules = [
        *(create_network(), create_network(nn.Tanh), trained, recalibrated, hooked),
        *(nn.AvgPool2d(2), nn.AvgPool2d(4), nn.MaxPool2d(2), Threshold(2), Threshold(3)),
        *map(create_closure, (2, 3, torch.tensor(2.0), torch.tensor(3.0))),
        *(Function(lambda x: x - x.flip(2)), Function(lambda x: x.flip(2) - x)),
    ]
    assert len({repr(get_cache_key(module)) for module in modules}) == len(modules)


def test_the_cache_key_is_independent_of_identity_mode_and_autograd_context():
    expected = get_cache_key(create_network())
    network = create_network().eval().requires_grad_(False)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert get_cache_key(network) == expected
    assert get_cache_key(load_backbone(network).spec.module) == expected


def test_a_loaded_backbone_is_unaffected_by_further_training():
    network = create_network()
    backbone = load_backbone(network)
    expected = backbone(PIXELS)
    network[0].weight.data += 1
    spec = pickle.loads(pickle.dumps(backbone.spec))
    assert_close(Backbone(spec, load_network(spec), "float32")(PIXELS), expected)


def test_threads_do_not_share_a_modules_attributes():
    class Stateful(nn.Module):
        def forward(self, inputs):
            self.inputs = inputs
            time.sleep(0.01)
            return self.inputs

    backbone = load_backbone(Stateful())
    with ThreadPoolExecutor(5) as pool:
        assert_close(torch.cat([taps[0] for taps in pool.map(backbone, PIXELS.split(1))]), INPUTS)


def test_saved_settings_require_the_same_weights_and_computation():
    settings = load_backbone(create_network()).spec.to_settings()
    check_plain_settings({"backbones": [settings]}, RidgeEncoder)
    saved = as_backbone_spec(settings)

    def restore_backbone(module):
        spec = replace(saved, module=module)
        return Backbone(spec, load_network(spec))

    assert restore_backbone(create_network()).spec.to_settings() == settings
    trained = create_network()
    trained[0].bias.data += 1e-6
    cases = {
        None: r"ventralis.load\(run_dir, modules=\{'mine': module\}\)",
        trained: "has other weights",
        create_network(nn.Tanh): "computes other features",
    }
    for module, message in cases.items():
        with pytest.raises(InputError, match=message):
            restore_backbone(module)


@pytest.mark.parametrize(
    ("module", "settings", "message"),
    [
        (Function(lambda inputs: dropout(inputs)), {}, "from that image alone"),
        (nn.BatchNorm2d(3, track_running_stats=False), {}, "from that image alone"),
        (Accumulator(), {"taps": ["sum"]}, "from that image alone"),
        (Function(lambda inputs: inputs * torch.nan), {}, "NaN"),
        (Function(lambda inputs: {"maps": inputs}), {}, "returns neither a tensor nor a tuple"),
        (nn.Linear(5, 5), {}, r"cannot process an input of shape \(1, 3, 8, 8\)"),
        (nn.Bilinear(8, 8, 1), {}, "required positional argument"),
        (nn.LazyLinear(5), {}, "must be initialized"),
        (create_network(), {"taps": ["conv"]}, "no layer 'conv'.* 0, 1, 2, 3, output"),
        (create_network(), {"weights": __file__}, "Load weights into the module"),
        (nn.ReLU, {}, "nn.Module instance"),
        (nn.ReLU(), {"std": 0}, "std of 'mine' must be"),
        (nn.ReLU(), {"mean": [0, 0]}, "mean of 'mine' must be"),
    ],
)
def test_unusable_modules_are_rejected(module, settings, message):
    with pytest.raises(InputError, match=message):
        load_backbone(module, **settings)


def test_specs_are_converted_and_copied_without_their_module():
    expected = BackboneSpec("resnet18", taps=[Tap("layer1"), Tap("layer2", 2)])
    taps = ["layer1", {"layer": "layer2", "pool": np.int64(2)}]
    assert repr(as_backbone_spec({"name": "resnet18", "taps": taps})) == repr(expected)
    assert as_backbone_spec(expected) is expected
    assert as_backbone_spec("resnet18") == BackboneSpec("resnet18")
    keys = ["name", "weights", "size_px", "taps", "seed", "pad_px", "crop", "keep_aspect"]
    assert list(expected.to_settings()) == keys
    spec = replace(expected, module=create_network())
    duplicate = copy.deepcopy(spec)
    assert duplicate == spec
    assert duplicate.module is spec.module
    assert duplicate.taps[0] is not spec.taps[0]
    assert repr(spec) != repr(replace(spec, module=create_network()))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (3, "Expected a BackboneSpec"),
        ({"size_px": 8}, r"name \(required\)"),
        ({"name": "pixels", "size": 8}, r"size_px.* has \['name', 'size'\]"),
        ({"name": "pixels", "taps": "output"}, "must be a list"),
        ({"name": "pixels", "taps": [{"pool": 2}]}, r"layer \(required\)"),
        ({"name": "pixels", "taps": [{"layer": "output", "pool": "max"}]}, "pool='max'"),
    ],
)
def test_invalid_specs_are_rejected(value, message):
    with pytest.raises(InputError, match=message):
        as_backbone_spec(value)


@pytest.mark.parametrize("key", ["module", "module_fingerprint"])
@pytest.mark.parametrize("value", ["torch.nn.Identity", {"class_path": "torch.nn.Identity"}])
def test_neither_a_checkpoint_nor_the_parser_accepts_a_class_path(key, value):
    settings = {"backbones": [{"name": "mine", key: value}]}
    with pytest.raises(InputError, match="backbones"):
        check_plain_settings(settings, RidgeEncoder)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--backbones", type=list[BackboneSpec])
    with pytest.raises(ArgumentError):
        parser.parse_object(settings)


def load_example_network(spec):
    module = create_network()
    return Network(module, hash_weights(module), spec.size_px or 8, stages=["0", "2"])


def test_a_registry_entry_adds_a_source_of_networks(monkeypatch):
    monkeypatch.setitem(NETWORK_LOADERS, "example", f"{__name__}:load_example_network")
    spec = BackboneSpec("example:small")
    assert Backbone(spec, load_network(spec)).shapes == [(4, 3, 3)] * 2
