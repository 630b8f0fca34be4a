"""A signal that is planted in a lab's betas returns at exactly its locations."""

import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2

from tests.helpers import build_fit_args, run_cli, run_cli_process, write_images
from tests.ventralis.run.test_brain_maps import AFFINE, create_brain_models

pytestmark = pytest.mark.slow
IMAGE_COUNT = 120


def write_events(root, stem="sub-01"):
    """Write the stimuli and events, and return a (IMAGE_COUNT,) signal that pixels predict."""
    names, colors = write_images(root / "stimuli", IMAGE_COUNT)
    events = pd.DataFrame({"onset": np.arange(IMAGE_COUNT) * 4, "duration": 1, "stim_file": names})
    events.to_csv(root / f"{stem}_events.tsv", sep="\t", index=False)
    return colors[:, 0]


def plant_signal(signal, shape, locations):
    """Return (*shape, n_trials) noise, with `signal` added at each of the `locations`."""
    betas = 0.1 * np.random.default_rng(0).standard_normal((*shape, len(signal)), np.float32)
    for location in locations:
        betas[location] += signal
    return betas


def build_args(root, betas, *flags, run_name="fit"):
    flags = "--data.betas", betas, "--data.events", "*_events.tsv", *flags
    return build_fit_args(root, root.parent / run_name, *flags)


def find_predicted(r):
    return np.argwhere(r > 0.8).tolist()


def test_voxels_return_in_every_command(tmp_path):
    root, planted = tmp_path / "data", {"sub-01": (3, 0, 1), "sub-02": (0, 4, 2)}
    grids = {"sub-01": ((4, 3, 2), AFFINE), "sub-02": ((2, 5, 3), np.diag([-2, 2, 2, 1]))}
    for subject, (shape, affine) in grids.items():
        betas = plant_signal(write_events(root, subject), shape, [planted[subject]])
        mask = np.ones(shape, np.uint8)
        mask[0, 0] = 0
        for name, values in (("betas", betas), ("mask", mask)):
            image = nibabel.Nifti1Image(values, None)
            image.set_qform(affine, "scanner")
            image.to_filename(root / f"{subject}_{name}.nii.gz")
    images = [f"img{index + 1}.png" for index in range(IMAGE_COUNT)]
    splits = pd.DataFrame({"image": images, "split": ["train"] * 90 + ["test"] * 30})
    splits.to_csv(root / "splits.csv", index=False)
    splits.replace("test", "val").to_csv(root / "val.csv", index=False)
    flags = "*_betas.nii.gz", "--data.mask", "*_mask.nii.gz", "--data.splits", root / "splits.csv"
    run_cli(*build_args(root, *flags), "--report=false")
    run_cli(
        *build_args(root, *flags, run_name="ensemble"), "--ensemble.members=2", "--report=false"
    )
    inputs = "--ckpt_path", tmp_path / "fit", "--data.root", root
    commands = {
        "blend": [tmp_path / "fit", tmp_path / "ensemble"],
        "validate": [*inputs, "--data.splits", root / "val.csv"],
        "test": [*inputs, "--data.subjects=[sub-02]"],
    }
    for command, args in commands.items():
        run_cli(command, *args, "--run_dir", tmp_path / command, "--report=false")
    shutil.rmtree(root)
    for name in ("fit", "ensemble", *commands):
        run_cli("report", tmp_path / name)
        for subject in list(grids)[name == "test" :]:
            image = nibabel.load(tmp_path / name / f"brain/{subject}_r.nii.gz")
            r, (shape, affine) = image.get_fdata(), grids[subject]
            assert find_predicted(r) == [list(planted[subject])]
            assert (r.shape, np.isnan(r).sum(), np.isnan(r[0, 0]).all()) == (shape, shape[2], True)
            assert (image.header["sform_code"], image.header["qform_code"]) == (0, 1)
            np.testing.assert_allclose(image.affine, affine, atol=1e-5)
        assert (tmp_path / name / "figures/volume.svg").is_file()


def test_vertices_return_to_their_hemispheres(tmp_path):
    root, meshes = tmp_path / "data", {"left": (11, 9), "right": (8, 2)}
    signal = write_events(root)
    for side, (vertex_count, vertex) in meshes.items():
        betas = plant_signal(signal, [vertex_count], [vertex])
        image = nibabel.GiftiImage(darrays=list(map(nibabel.gifti.GiftiDataArray, betas.T)))
        image.to_filename(root / f"sub-01_hemi-{side[0].upper()}_space-fsnative_betas.func.gii")
    run_cli(*build_args(root, "*.func.gii"))
    for side, (vertex_count, vertex) in meshes.items():
        r = nibabel.load(tmp_path / f"fit/brain/sub-01_fsnative_{side}.func.gii").darrays[0].data
        assert (len(r), find_predicted(r)) == (vertex_count, [[vertex]])


@pytest.mark.parametrize(
    ("kind", "rank_count"), [("p", 1), pytest.param("d", 2, marks=pytest.mark.distributed)]
)
def test_grayordinates_and_parcels_return_to_their_columns(tmp_path, kind, rank_count):
    root, axis = tmp_path / "data", create_brain_models()
    if kind == "p":
        axis = cifti2.ParcelsAxis.from_brain_models([(f"0{n}", axis[n : n + 1]) for n in range(10)])
    betas = plant_signal(write_events(root), [len(axis)], [1, 4, 7])
    axes = cifti2.SeriesAxis(0, 1, IMAGE_COUNT), axis
    cifti2.Cifti2Image(betas.T, axes).to_filename(root / f"sub-01_betas.{kind}tseries.nii")
    args = build_args(root, "*tseries.nii")
    run_cli(*args) if rank_count == 1 else run_cli_process(*args, n_ranks=rank_count)
    image = nibabel.load(tmp_path / f"fit/brain/sub-01_scores.{kind}scalar.nii")
    assert (image.header.get_axis(0).name[0], image.header.get_axis(1)) == ("r", axis)
    assert find_predicted(image.get_fdata()[0]) == [[1], [4], [7]]
    assert np.isfinite(image.get_fdata()[0]).all()
