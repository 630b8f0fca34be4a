"""Small spike recordings for the tests of readers, models and the layer study."""

import h5py
import numpy as np
import pandas as pd
from lightning.pytorch import Trainer
from pynwb import NWBHDF5IO, NWBFile

import ventralis
from datamodules import SpikeDataModule
from datamodules.readers import ReadOptions, read_dataset
from datamodules.readers.spikes.options import SpikeOptions
from datamodules.simulators import SIMULATORS, Simulation
from datamodules.spikes import TrialColumns, Windows
from encoders import TrajectoryEncoder
from encoders.backbones import as_backbone_spec
from tests.helpers import create_pixel_model, save_data, write_images
from ventralis.studies.base import StudyContext
from ventralis.studies.layers import Layers

BIN_START_MS = np.arange(-150, 250, 10)
SEW = {"name": "spikingjelly:sew_resnet18", "weights": "untrained", "size_px": 32, "crop": 0.875}
CNN = SEW | {"name": "resnet18"}
PIXELS = {"name": "pixels", "size_px": 4, "taps": [{"layer": "output", "pool": 2}]}
PAPER_DATA = {"folds": 8, "select_units": True}


def load_spikes(root, stage="fit", known_targets=None, **settings):
    data = SpikeDataModule(root, **settings)
    data.load(stage, known_targets=known_targets)
    return data


def fit_spikes(root, run_dir=None, model=None, ensemble=None, **data_settings):
    model, data = model or create_pixel_model(), SpikeDataModule(root, **data_settings)
    return ventralis.fit(model, data, run_dir, ensemble=ensemble, verbose=False)


def create_prefr_model():
    return TrajectoryEncoder(SEW, layer=2, feature_set="Ts", preceding=True)


def run_layer_study(root, networks=(PIXELS,), preceding=None, **data_settings):
    data = SpikeDataModule(root, **PAPER_DATA | data_settings)
    study = Layers(data, networks=list(map(as_backbone_spec, networks)), preceding=preceding)
    return study.run(
        StudyContext(Trainer(devices=1, logger=False, enable_progress_bar=False), root)
    )


def read_arrays(path):
    with h5py.File(path) as file:
        return {
            key: (data.asstr() if data.dtype == object else data)[:] for key, data in file.items()
        }


def read_single_trials(root, columns=None):
    """Return the `SubjectTrials` of all units, with rates in the default windows."""
    spikes = SpikeOptions(Windows().spans, columns or TrialColumns())
    (subject,) = read_dataset(root, ReadOptions(task="spikes", spikes=spikes)).subjects
    return subject


def get_units(data):
    return data.recording.time_axis.collapse_columns(data.recording.targets).set_index("target")


def get_rates(data):
    """Return (n_images, n_units, 22) mean rates: 21 windows and the mean-rate window."""
    return data.recording.subjects[0].responses.view(len(data.stimuli), -1, 22)


def create_nwb():
    return NWBFile("test", "test", pd.Timestamp("2020-01-01", tz="UTC").to_pydatetime())


def save_nwb(nwb, path):
    with NWBHDF5IO(path, "w") as file:
        file.write(nwb)


def save_binned(root, trials, values):
    save_data(root, trials, values)
    bins = pd.DataFrame({"start_ms": BIN_START_MS, "end_ms": BIN_START_MS + 10})
    bins.to_csv(root / "bins.csv", index=False)


def simulate_population(root):
    """Write 80 training and 12 test images; unit 0 is silent, and unit 1 lacks one image."""
    SIMULATORS["spikes-table"](root, Simulation(images=92, targets=13, subjects=1, repeats=4))
    trials, counts = pd.read_csv(root / "trials.csv"), np.load(root / "responses.npy").astype("f4")
    number = trials.image.str.extract(r"(\d+)")[0].astype(int)
    trials.assign(split=np.where(number > 80, "test", "train")).to_csv(root / "trials.csv")
    counts[:, 0], counts[number == 5, 1] = 0, np.nan
    np.save(root / "responses.npy", counts)
    return root


def write_binned_counts(root):
    """Write and return (120, 4, 40) counts for 30 images, of which the last 6 are marked `test`."""
    names, colors = write_images(root / "images", 30)
    images = np.tile(np.arange(30), 4)
    rate_hz = 20 + 40 * np.exp(colors[images, :4, None] / 2) * (BIN_START_MS >= 50)
    counts = np.random.default_rng(0).poisson(rate_hz / 100).astype(np.float32)
    trials = {"image": np.take(names, images), "split": np.where(images < 24, "train", "test")}
    save_binned(root, pd.DataFrame(trials), counts)
    return counts


def write_rapid_recording(root, layout, interval_ms, is_shuffled=True):
    """Units 0 to 5 respond from 70 to 170 ms and prefer a category; 6 to 11 do not respond."""
    rng = np.random.default_rng(0)
    names, colors = write_images(root / "images", 40)
    repeats = [rng.permutation(40) if is_shuffled else np.arange(40) for _ in range(10)]
    images, categories = np.concatenate(repeats), colors[:, 0] > 0
    onset_bins = 100 + np.arange(len(images)) * interval_ms // 10
    rate_hz = np.full((onset_bins[-1] + 100, 12), 10.0)
    evoked_hz = 30 * np.exp(colors[:, 1:7] / 4) * (1 + categories[:, None])
    for onset, image in zip(onset_bins, images, strict=True):
        rate_hz[onset + 7 : onset + 17, :6] += evoked_hz[image]
    counts = rng.poisson(rate_hz / 100)
    trials = pd.DataFrame({"image": np.take(names, images), "category": categories[images]})
    if layout != "table without onsets":
        trials["onset_s"] = onset_bins / 100
    if layout == "phy":
        bins, units = (indices.repeat(counts[counts > 0]) for indices in counts.nonzero())
        np.save(root / "spike_times.npy", 300 * bins + 150)
        np.save(root / "spike_clusters.npy", units)
        (root / "params.py").write_text("sample_rate = 30000.")
        trials.to_csv(root / "onsets.csv", index=False)
    else:
        save_binned(root, trials, counts[onset_bins[:, None] + BIN_START_MS // 10].swapaxes(1, 2))
