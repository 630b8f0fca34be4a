"""Closed-form fits under a memory budget and on several ranks."""

import gc
import pickle
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port

import ventralis
from datamodules import ArrayDataModule
from encoders import ReadoutEncoder, RidgeEncoder
from encoders.cross_validation import assign_fits
from encoders.distributed import DistributedContext
from numerics import design, memory
from numerics.design import DesignMatrix

RNG = np.random.default_rng(0)
# With a forced sketch, the bands take the stored kernel, the Gram matrix and the stored kernel.
FEATURES = {
    name: RNG.standard_normal((150, width), np.float32) / np.arange(1, width + 1, dtype="f")
    for name, width in {"wide": 400, "narrow": 6, "other": 200}.items()
}
RESPONSES = FEATURES["wide"][:, :5] + FEATURES["narrow"][:, :5] + 0.1 * RNG.normal(size=(150, 5))
RESPONSES[:4, 1] = np.nan


def fit_arrays(model, **trainer_options):
    data = ArrayDataModule(RESPONSES, features=FEATURES)
    with patch.multiple(design, _MAX_EXACT_SIZE=1, _MIN_SKETCH_SIZE=1):
        result = ventralis.fit(model, data, verbose=False, **trainer_options)
    predicted = result.model.predict(features=FEATURES)
    return result.model.heldout.scores["r"].to_numpy(), np.asarray(predicted)


@pytest.mark.parametrize("max_axes", [20, None])
def test_a_small_budget_costs_more_passes_and_changes_no_result(max_axes, monkeypatch):
    reads, read_band = [], RidgeEncoder.read_band

    def record_read(self, stimuli, band):
        reads.extend([band] * (not self.is_fitted))
        return read_band(self, stimuli, band)

    monkeypatch.setattr(RidgeEncoder, "read_band", record_read)
    expected = fit_arrays(RidgeEncoder(max_axes=max_axes))
    assert reads == list(FEATURES)
    monkeypatch.setattr(memory, "get_memory_budget", lambda device: 0)
    actual = fit_arrays(RidgeEncoder(max_axes=max_axes))
    assert reads == list(FEATURES) * (1 + 7)
    assert expected[0].min() > 0.7
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=2e-3)


@pytest.mark.parametrize(
    ("costs", "is_sharded", "expected"),
    [
        ([5], True, [[None, None]]),
        ([9, 1], True, [[None, None], [None, None]]),
        ([4, 9, 5], True, [[1, 1], [0, 0], [1, 1]]),
        ([9, 1], False, [[0, 1], [0, 1]]),
    ],
)
def test_ranks_take_whole_subjects_only_if_that_is_balanced(costs, is_sharded, expected):
    assert assign_fits(costs, 2, DistributedContext(0, 2), is_sharded) == expected


def create_item(rank):
    large = torch.arange(40_000.0).view(200, 200).T + rank
    return {"large": large, "rest": [torch.zeros(0, 3), torch.tensor(rank == 1), "text"]}


def check_collectives(rank, store_path):
    dist.init_process_group("gloo", store=dist.FileStore(store_path, 3), rank=rank, world_size=3)
    distributed, items = DistributedContext(rank, 3), list(map(create_item, range(3)))
    with (
        patch.object(dist, "gather_object", wraps=dist.gather_object) as gather,
        patch.object(dist, "broadcast_object_list", wraps=dist.broadcast_object_list) as broadcast,
    ):
        results = distributed.gather(items[rank]) + distributed.all_gather(items[rank])
    calls = gather.call_args_list + broadcast.call_args_list
    assert max(len(pickle.dumps(call.args[0])) for call in calls) < 1000
    for actual, expected in zip(results, items * (1 if rank else 2), strict=True):
        assert actual["large"].equal(expected["large"])
        assert repr(actual["rest"]) == repr(expected["rest"])
    gc.disable()  # Device memory must not wait for the garbage collector.
    storage = weakref.ref(distributed.broadcast(torch.ones(9)).untyped_storage())
    distributed.synchronize()
    assert storage() is None
    distributed.sum_tensors([items[rank]["large"]])
    assert items[rank]["large"].equal(3 * create_item(1)["large"])


@pytest.mark.distributed
@pytest.mark.subprocess
@pytest.mark.cpu_only
def test_collectives_send_tensors_outside_the_pickles(tmp_path):
    torch.multiprocessing.spawn(check_collectives, (str(tmp_path / "store"),), 3)


def check_shared_fits(rank, port, expected):
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    compute_axes = DesignMatrix.compute_principal_axes
    with (
        patch.dict("os.environ", variables, LOCAL_RANK=str(rank)),
        patch.object(DesignMatrix, "compute_principal_axes", autospec=True) as factorize,
    ):
        factorize.side_effect = compute_axes
        for model, results in zip(create_models(), expected, strict=True):
            factorize.reset_mock()
            actual = fit_arrays(model, accelerator="cpu", devices=2, strategy="ddp")
            for pair in zip(actual, results, strict=True):
                np.testing.assert_allclose(*pair, atol=2e-3)
            if isinstance(model, RidgeEncoder):  # Of 7 fits, the final one counts twice.
                calls = [call for call in factorize.call_args_list if len(call.args) == 5]
                assert len(calls) == len(FEATURES) * (3 + rank)


def create_models():
    return RidgeEncoder(max_axes=20), RidgeEncoder(max_axes=None), ReadoutEncoder()


@pytest.mark.distributed
@pytest.mark.subprocess
@pytest.mark.cpu_only
def test_two_ranks_divide_the_fits_and_match_one_process():
    expected = list(map(fit_arrays, create_models()))
    torch.multiprocessing.spawn(check_shared_fits, (str(find_free_network_port()), expected), 2)
