"""Reading each format's mean responses per image, compared with a plain script, on simulated data.

    python -m benchmarks.readers [FORMAT ...]

Each script's time includes hashing every image: either its file's bytes, or its decoded pixels,
which are an image's identity in Ventralis. Ventralis computes both hashes, checks the values and
estimates the ceilings. Its cache is empty in each call; the page cache is warm on both sides.
"""

import hashlib
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pandas as pd
from PIL import Image
from pynwb import NWBHDF5IO
from scipy.io import loadmat
from scipy.stats import zscore

from benchmarks.timing import create_scratch_directory, measure_best_time, print_header, print_row
from datamodules import ResponseDataModule, SpikeDataModule
from datamodules.simulators import SIMULATORS, Simulation
from datamodules.spikes.settings import Windows

SPANS = Windows().spans
PER_SECOND = 1000 / np.diff(SPANS)[:, 0]


def hash_images(root: Path, decode: bool) -> list[str]:
    """Hash the images' pixels if `decode`, else their files. NSD stores pixels, and no files."""
    if (path := next(root.rglob("nsd_stimuli.hdf5"), None)) is not None:
        rows = np.sort(loadmat(next(root.rglob("nsd_expdesign.mat")))["subjectim"][0]) - 1
        with h5py.File(path) as file:
            images = file["imgBrick"]
            return [hashlib.sha256(images[row]).hexdigest() for row in rows]
    return [
        hashlib.sha256(np.asarray(Image.open(path)) if decode else path.read_bytes()).hexdigest()
        for path in root.rglob("*.png")
    ]


def average_by_image(values: np.ndarray, images: Iterable[object]) -> np.ndarray:
    return pd.DataFrame(values.reshape(len(values), -1)).groupby(list(images)).mean().to_numpy()


def read_table(root: Path) -> np.ndarray:
    return average_by_image(
        np.load(root / "responses.npy"), pd.read_csv(root / "trials.csv")["image"]
    )


def read_algonauts(root: Path) -> np.ndarray:
    return np.hstack([np.load(path) for path in sorted(root.rglob("?h_training_fmri.npy"))])


def read_nsd(root: Path) -> np.ndarray:
    design, hemispheres = loadmat(next(root.rglob("nsd_expdesign.mat"))), []
    for hemisphere in ("lh", "rh"):
        mask = (
            nibabel.load(next(root.rglob(f"{hemisphere}.nsdgeneral.mgz"))).get_fdata().ravel() > 0
        )
        sessions = sorted(root.rglob(f"{hemisphere}.betas_session*.mgh"))
        betas = (np.asarray(nibabel.load(path).dataobj).squeeze()[mask].T for path in sessions)
        hemispheres.append(np.vstack([zscore(session) for session in betas]))
    image_ids = design["subjectim"][0, design["masterordering"][0, : len(hemispheres[0])] - 1]
    return average_by_image(np.hstack(hemispheres), image_ids)


def convert_counts_to_rates(counts: np.ndarray, start_ms: np.ndarray) -> np.ndarray:
    sums = [counts[..., first:last].sum(-1) for first, last in start_ms.searchsorted(SPANS)]
    return np.stack(sums, -1) * PER_SECOND


def read_spike_table(root: Path) -> np.ndarray:
    start_ms = pd.read_csv(root / "bins.csv")["start_ms"].to_numpy()
    rates = convert_counts_to_rates(np.load(root / "responses.npy"), start_ms)
    return average_by_image(rates, pd.read_csv(root / "trials.csv")["image"])


def read_rasters(root: Path) -> np.ndarray:
    units = []
    for content in (loadmat(path, simplify_cells=True) for path in sorted(root.glob("*.mat"))):
        counts, onset = content["raster_data"], content["raster_site_info"]["alignment_event_time"]
        rates = convert_counts_to_rates(counts, np.arange(counts.shape[1]) + 1 - onset)
        units.append(average_by_image(rates, content["raster_labels"]["stimulus_ID"]))
    return np.hstack(units)


def average_spike_times(
    units: Iterable[np.ndarray], onsets_s: np.ndarray, images: Iterable[str]
) -> np.ndarray:
    edges = onsets_s[:, None, None] + SPANS / 1000 - 1e-9
    counts = [np.diff(np.searchsorted(times, edges))[..., 0] for times in units]
    return average_by_image(np.stack(counts, 1) * PER_SECOND, images)


def read_nwb(root: Path) -> np.ndarray:
    with NWBHDF5IO(root / "day1.nwb", "r") as file:
        content = file.read()
        trials = content.trials.to_dataframe()
        return average_spike_times(
            content.units["spike_times"][:], trials["start_time"].to_numpy(), trials["image"]
        )


def read_phy(root: Path) -> np.ndarray:
    times, clusters = (
        np.load(root / f"day1/spike_{name}.npy").ravel() for name in ("times", "clusters")
    )
    labels, trials = (
        pd.read_csv(root / "day1/cluster_group.tsv", sep="\t"),
        pd.read_csv(root / "day1/onsets.csv"),
    )
    trains = np.split(times[clusters.argsort(kind="stable")], np.bincount(clusters).cumsum())
    units = (trains[n] / 30_000 for n in labels.query("group != 'noise'")["cluster_id"])
    return average_spike_times(units, trials["onset_s"].to_numpy(), trials["image"])


FMRI_SIZE, SPIKE_SIZE = (1000, 20_000, 3), (80, 400, 12)
SCRIPTS: dict[str, tuple[Callable[[Path], np.ndarray], tuple[int, int, int]]] = {
    "table": (read_table, FMRI_SIZE),
    "algonauts": (read_algonauts, FMRI_SIZE),
    "nsd-fsaverage": (read_nsd, FMRI_SIZE),
    "spikes-table": (read_spike_table, SPIKE_SIZE),
    "spikes-rasters": (read_rasters, SPIKE_SIZE),
    "spikes-nwb": (read_nwb, SPIKE_SIZE),
    "spikes-phy": (read_phy, SPIKE_SIZE),
}


def read_with_ventralis(data_class: type[ResponseDataModule], root: Path) -> np.ndarray:
    # With a shared cache, repeated calls would read the pixel digests and NSD's betas from it.
    with create_scratch_directory():
        (data := data_class(root)).load("fit")
    return data.recording.subjects[0].responses.numpy()


def main(names: Iterable[str] = SCRIPTS) -> None:
    titles = ["Script, hashing bytes", "Script, hashing pixels"]
    print_header(["Format", "Images x targets", "Ventralis", *titles, "Differs by"])
    measure = partial(measure_best_time, budget_s=1.5)
    for name in names:
        script, (image_count, target_count, repeat_count) = SCRIPTS[name]
        with create_scratch_directory() as directory:
            simulation = Simulation(image_count, target_count, subjects=1, repeats=repeat_count)
            SIMULATORS[name](root := directory / "data", simulation)
            data_class = SpikeDataModule if name.startswith("spikes") else ResponseDataModule
            ventralis_s, actual = measure(partial(read_with_ventralis, data_class, root))
            reading_s, expected = measure(partial(script, root))
            scripts_s = [
                reading_s + measure(partial(hash_images, root, decode))[0]
                for decode in (False, True)
            ]
        # The two order the images differently.
        error = np.abs(np.sort(actual, 0) - np.sort(expected, 0)).max()
        cells = [f"{script_s:.2f} s, {script_s / ventralis_s:.1f}x" for script_s in scripts_s]
        size = f"{image_count:,} x {target_count:,}"
        print_row([name, size, f"{ventralis_s:.2f} s", *cells, f"{error:.0e}"])


if __name__ == "__main__":
    main(sys.argv[1:] or SCRIPTS)
