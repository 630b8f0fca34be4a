"""What a gradient step reads, copies and waits for."""

import copy
import gc
import weakref
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from torch.nn.utils import get_total_norm
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from datamodules.images import InMemoryStimulus, Stimulus
from datamodules.io.feature_cache import FeatureCache
from datamodules.resizing import PixelFormat
from encoders.trained.resident import ResidentPixels, ResidentResponses
from numerics import memory
from tests.encoders.test_trained import (
    HEAD_ONLY,
    MODELS,
    RESNET,
    create_config,
    create_phase,
    fit_config,
    interrupt_fit,
    write_subjects,
)
from tests.helpers import DEVICE

CROPPED = create_config("Finetune", RESNET, create_phase(2, trunk="all", min_crop=0.7), embedding=2)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and --cuda")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_subjects(root := tmp_path_factory.mktemp("subjects"), image_count=30)
    return root


class SynchronizationCounter(TorchDispatchMode):
    """Counts the operators that would synchronize a GPU; `meta` tensors stand for its tensors."""

    def __init__(self):
        super().__init__()
        self.operator_count, self.counts = 0, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        has_host_operand = len({x.device for x in tensors if x.ndim}) > 1
        has_mask = any(x.dtype == torch.bool for x in tensors)
        is_masked_index = has_mask and func.__name__.startswith("index")
        reads_values = torch.Tag.data_dependent_output in func.tags
        has_dynamic_shape = func.__name__.startswith(("nonzero", "masked_select", "bincount"))
        self.operator_count += 1
        if has_host_operand or is_masked_index or reads_values or has_dynamic_shape:
            self.counts[func.__name__] += 1
        return func(*args, **(kwargs or {}))


class StepMonitor(Callback):
    """Runs each stage's second epoch of steps, and a `meta` copy of its head, in `counter`."""

    def __init__(self):
        self.counter, self.stack = SynchronizationCounter(), ExitStack()

    def on_train_batch_start(self, trainer, model, *_):
        if trainer.current_epoch == 1:
            self.stack.enter_context(self.counter)

    def on_train_batch_end(self, *_):
        self.stack.close()

    def on_train_start(self, trainer, model):
        head = copy.deepcopy(model.stage_model.head).to("meta")
        taps = [torch.zeros(2, *shape, device="meta") for shape in model.backbone.shapes]
        with self.counter, torch.no_grad():
            head(taps)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", MODELS)
def test_a_step_has_no_operator_that_synchronizes(root, name):
    monitor = StepMonitor()
    with monitor.stack:
        fit_config(MODELS[name], root, callbacks=[monitor], max_epochs=2, limit_train_batches=1)
    assert monitor.counter.operator_count > 100
    assert monitor.counter.counts == {}


@needs_cuda
@pytest.mark.parametrize("name", MODELS)
def test_a_cuda_step_does_not_synchronize(root, name):
    class SynchronizationGuard(Callback):
        step_count = 0

        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            # An epoch's first step moves the accumulator of Lightning's logged loss.
            if trainer.current_epoch and batch_idx:
                torch.cuda.set_sync_debug_mode("error")
                self.step_count += 1

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    config, guard = copy.deepcopy(MODELS[name]), SynchronizationGuard()
    for phase in config["init_args"]["phases"]:
        phase["batch_size"] = 4
    try:
        fit_config(config, root, callbacks=[guard], max_epochs=2, precision="bf16-mixed")
    finally:
        guard.on_train_batch_end()
    assert guard.step_count > 0


@pytest.mark.parametrize("config", [CROPPED, HEAD_ONLY])
def test_later_epochs_read_nothing_and_streaming_gives_the_same_model(root, monkeypatch, config):
    class EpochRecorder(Callback):
        def on_train_epoch_start(self, trainer, model):
            read_counts.append(0)

        def on_validation_end(self, *_):
            finished_counts.append(read_counts[-1])

    def count_reads(read):
        def read_counted(self, argument, *args):
            read_counts[-1] += bool(argument)  # `size_px`, or the digests
            return read(self, argument, *args)

        return read_counted

    read_counts, finished_counts = [0], []
    monkeypatch.setattr(Stimulus, "decode", count_reads(Stimulus.decode))
    monkeypatch.setattr(FeatureCache, "read", count_reads(FeatureCache.read))
    options = {"callbacks": [EpochRecorder()], "max_epochs": 2}
    expected = fit_config(config, root, **options).scores
    assert finished_counts[-1] == 0
    monkeypatch.setattr(memory, "get_memory_budget", lambda _: 0)
    actual = fit_config(config, root, **options).scores
    assert finished_counts[-1] > 0
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=0 if DEVICE == "cpu" else 1e-2)


def test_resident_pixels_keep_their_order_within_and_past_the_budget(monkeypatch):
    images = torch.randint(256, (7, 4, 4, 3), generator=torch.Generator().manual_seed(0)).byte()
    stimuli = [InMemoryStimulus.from_pixels(str(n), x.numpy()) for n, x in enumerate(images)]
    monkeypatch.setattr(memory, "get_memory_budget", lambda _: images[:2].nbytes)
    pixels = ResidentPixels(torch.device(DEVICE), PixelFormat(4))
    for rows in [[0, 1], [2, 1, 3], [6, 3, 0, 6, 4], [], [5, 4, 3, 2, 1, 0]]:
        actual = pixels.load_pixels([stimuli[row] for row in rows], 4)
        assert_close(actual, images[rows].to(DEVICE))
    resident_count = sum(not pixels.get_missing_formats(4, stimulus) for stimulus in stimuli)
    assert resident_count == (2 if DEVICE == "cpu" else 4)


@pytest.mark.parametrize("budget_bytes", [0, 30, 1000])
def test_resident_responses_give_z_scores_with_nan_for_unseen_images(monkeypatch, budget_bytes):
    monkeypatch.setattr(memory, "get_memory_budget", lambda _: budget_bytes)
    nan = torch.nan
    subjects = [
        SimpleNamespace(rows=torch.tensor([0, 2]), responses=torch.tensor([[1.0, 5], [3, 5]])),
        SimpleNamespace(rows=torch.tensor([1, 2]), responses=torch.tensor([[nan], [8]]).double()),
    ]
    mean, scale = torch.tensor([[2.0, 5, 2], [0.5, 0, 3]]).double()
    responses = ResidentResponses(subjects, 4, mean, scale, torch.device(DEVICE))
    expected = torch.tensor([[2, nan, 2], [nan, nan, nan], [-2, nan, nan], [nan, nan, nan]])
    for _ in range(2):  # The stored responses are unchanged.
        assert_close(responses.compute_z_scores([2, 3, 0, 1]).cpu(), expected, equal_nan=True)
    assert responses.compute_z_scores([]).shape == (0, 3)


@pytest.mark.parametrize("precision", ["bf16-mixed", pytest.param("16-mixed", marks=needs_cuda)])
def test_the_fused_optimizer_steps_on_clipped_gradients_in_mixed_precision(root, precision):
    class NormRecorder(Callback):
        def on_train_batch_end(self, trainer, model, *_):
            assert trainer.optimizers[0].defaults["fused"]
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            self.norm = float(get_total_norm(gradients))

    config = create_config("Finetune", RESNET, create_phase(8, clip=1e-3), embedding=2)
    recorder, epoch_count = NormRecorder(), 8 if precision == "16-mixed" else 1
    fit_config(config, root, callbacks=[recorder], precision=precision, max_epochs=epoch_count)
    assert recorder.norm == pytest.approx(1e-3, rel=1e-3)


def test_moments_that_were_saved_in_another_layout_resume_to_the_same_weights(root, tmp_path):
    class WeightRecorder(Callback):
        def on_train_batch_end(self, trainer, model, *_):
            self.weights = [x.detach().cpu().clone() for x in model.stage_model.parameters()]

    path = interrupt_fit(CROPPED, root, tmp_path, 0, 1)
    checkpoint = torch.load(path)
    (optimizer_state,) = checkpoint["optimizer_states"]
    assert not all(state["exp_avg"].is_contiguous() for state in optimizer_state["state"].values())
    for state in optimizer_state["state"].values():
        state.update({name: values.cpu().contiguous() for name, values in state.items()})
    torch.save(checkpoint, path)
    actual, expected = WeightRecorder(), WeightRecorder()
    fit_config(CROPPED, root, tmp_path, callbacks=[actual])
    fit_config(CROPPED, root, callbacks=[expected])
    assert_close(actual.weights, expected.weights, rtol=0, atol=0 if DEVICE == "cpu" else 1e-2)


def test_a_failed_fit_frees_its_resident_data(root):
    class Failure(Callback):
        def on_train_batch_end(self, trainer, model, *_):
            pixels = next(iter(model._pixels._images.values()))
            self.references = weakref.ref(pixels.untyped_storage()), weakref.ref(model._responses)
            self.model = model
            raise MemoryError

    with pytest.raises(MemoryError):
        fit_config(CROPPED, root, callbacks=[failure := Failure()])
    gc.collect()
    assert [reference() for reference in failure.references] == [None, None]
