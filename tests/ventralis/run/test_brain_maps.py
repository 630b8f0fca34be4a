"""Per-target values return to their voxels, vertices, grayordinates and parcels."""

import json

import nibabel
import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2

from datamodules.grids import CiftiGrid, SurfaceGrid, VectorGrid, VolumeGrid
from datamodules.readers.betas.images import load_image
from ventralis.run import RunDirectory
from ventralis.run.brain_files import write_brain_maps
from ventralis.run.brain_maps import build_brain_maps
from ventralis.run.grid_file import write_grids

AFFINE = np.array([[0, -2, 0, 9], [3, 0, 0, 4], [0, 0, 1.5, -1], [0, 0, 0, 1]])


def export_values(directory, grids=None, **columns):
    """Export the column `gain`, which is 1, 2, ..., and return the notices."""
    run = RunDirectory(directory)
    run.write_json("metrics.json", {"simulated": False})
    if grids:
        write_grids(run, {"": grids})
    table = pd.DataFrame({"subject": "", "target": "any", **columns})
    maps, notices = build_brain_maps(run, table.assign(gain=table.index + 1), ["gain"])
    write_brain_maps(run, maps)
    return " ".join(notices)


def get_finite_values(array):
    return {tuple(index): array[tuple(index)] for index in np.argwhere(np.isfinite(array)).tolist()}


def list_map_names(directory):
    return sorted(path.name for path in directory.glob("brain/*"))


def create_brain_models():
    """Unsorted vertices, the right hemisphere first, and two structures of voxels."""
    from_surface = cifti2.BrainModelAxis.from_surface
    volume = {"affine": AFFINE, "volume_shape": (4, 3, 2)}
    return (
        from_surface([7, 2, 5], 9, "CortexRight")
        + cifti2.BrainModelAxis("ThalamusLeft", [[3, 0, 1], [0, 2, 0]], **volume)
        + from_surface([0, 5, 7, 10], 11, "CortexLeft")
        + cifti2.BrainModelAxis("AmygdalaRight", [[1, 1, 1]], **volume)
    )


@pytest.mark.parametrize(("sform_code", "qform_code"), [(4, 1), (0, 1), (2, 0), (4, 4)])
def test_nifti_keeps_both_transforms(tmp_path, sform_code, qform_code):
    source = nibabel.Nifti1Image(np.zeros((4, 3, 2, 5), np.int16), None)
    source.set_qform(np.diag([3, 2, 1.5, 1]), qform_code)
    source.set_sform(AFFINE, sform_code)
    source = nibabel.Nifti1Image.from_bytes(source.to_bytes())
    assert not export_values(tmp_path, [VolumeGrid.from_image(source)], target=["3_0_1", "0_2_0"])
    image = nibabel.load(tmp_path / "brain/gain.nii.gz")
    assert get_finite_values(image.get_fdata()) == {(3, 0, 1): 1, (0, 2, 0): 2}
    assert (image.shape, image.header.get_zooms()) == ((4, 3, 2), (3, 2, 1.5))
    np.testing.assert_equal(image.affine, source.affine)
    np.testing.assert_equal(image.get_sform(coded=True), source.get_sform(coded=True))
    np.testing.assert_equal(image.get_qform(coded=True), source.get_qform(coded=True))


@pytest.mark.parametrize("grid", [VolumeGrid((40_000, 1, 2)), VolumeGrid((9, 1, 2), AFFINE, 0)])
def test_volume_without_affine_gets_no_space(tmp_path, grid):
    assert "1 targets has no affine" in export_values(tmp_path, [grid], target=["8_0_1"])
    image = nibabel.load(tmp_path / "brain/gain.nii.gz")
    assert (image.shape, image.header["sform_code"], image.header["qform_code"]) == (
        grid.shape,
        0,
        0,
    )
    assert get_finite_values(image.get_fdata()) == {(8, 0, 1): 1}


def test_grids_of_format_1_are_read(tmp_path):
    grids = {"subjects": {"": {"shape": [4, 3, 2], "affine": AFFINE.tolist()}}, "format_version": 1}
    (tmp_path / "grids.json").write_text(json.dumps(grids))
    assert not export_values(tmp_path, target=["3_0_1"])
    image = nibabel.load(tmp_path / "brain/gain.nii.gz")
    np.testing.assert_equal(image.affine, AFFINE)
    assert get_finite_values(image.get_fdata()) == {(3, 0, 1): 1}


def test_vector_has_no_map(tmp_path):
    assert "for 2 targets, since" in export_values(tmp_path, [VectorGrid(2)], target=["0", "1"])
    assert list_map_names(tmp_path) == []


def test_gifti_keeps_each_native_mesh(tmp_path):
    grids = [SurfaceGrid(11, "lh"), SurfaceGrid(8, "rh")]
    assert not export_values(tmp_path, grids, hemisphere=["rh", "lh", "lh"], vertex=[3, 10, 3])
    for side, count, expected in (("left", 11, {(10,): 2, (3,): 3}), ("right", 8, {(3,): 1})):
        image = nibabel.load(tmp_path / f"brain/surface_{side}.func.gii")
        assert image.meta["AnatomicalStructurePrimary"] == f"Cortex{side.title()}"
        assert (len(image.agg_data()), get_finite_values(image.agg_data())) == (count, expected)


def test_gifti_of_an_unknown_hemisphere_names_no_structure(tmp_path):
    assert not export_values(tmp_path, [SurfaceGrid(5)], vertex=[3])
    image = nibabel.load(tmp_path / "brain/surface.func.gii")
    assert (dict(image.meta), get_finite_values(image.agg_data())) == ({}, {(3,): 1})


@pytest.mark.parametrize(
    ("space", "stem", "count"),
    [
        ("fs_LR", "fsLR", 32_492),
        ("32k_fs_LR", "fsLR_32k", 32_492),
        ("fsLR_den-59k", "fsLR_59k", 59_292),
        ("FSLR164K", "fsLR_164k", 163_842),
    ],
)
def test_table_layout_exports_fslr(tmp_path, space, stem, count):
    notice = export_values(
        tmp_path, space=space, hemisphere=["R", "R", ""], vertex=[count - 1, 4, 5]
    )
    assert notice.startswith(f"1 {stem} targets lack a hemisphere")
    assert list_map_names(tmp_path) == [f"{stem}_right.func.gii"]
    values = nibabel.load(tmp_path / f"brain/{stem}_right.func.gii").agg_data()
    assert (len(values), get_finite_values(values)) == (count, {(count - 1,): 1, (4,): 2})


@pytest.mark.parametrize(
    ("space", "expected"), [("fsLR", "the density as `space`"), ("fsLR_91k", "(fsLR_91k) is not")]
)
def test_fslr_of_another_density_is_not_guessed(tmp_path, space, expected):
    notice = export_values(tmp_path, space=space, hemisphere=["lh", "rh"], vertex=[4, 32_492])
    assert notice.startswith("No brain map was written for 2 targets")
    assert expected in notice
    assert list_map_names(tmp_path) == []


def test_dscalar_keeps_the_brain_models(tmp_path):
    axis = create_brain_models()
    notice = export_values(
        tmp_path,
        [CiftiGrid(axis)],
        target=["lh.7", "rh.7", "1_1_1", "0_2_0", "lh.2"],
        structure=["CortexLeft", "cortex_right", "amygdala_right", "ThalamusLeft", "CortexLeft"],
        vertex=[7, 7, None, None, 2],
    )
    assert "for 1 targets, since their labels match no" in notice
    image = nibabel.load(tmp_path / "brain/scores.dscalar.nii")
    assert image.nifti_header["intent_code"] == 3006
    assert (image.header.get_axis(0).name.tolist(), image.header.get_axis(1)) == (["gain"], axis)
    assert get_finite_values(image.get_fdata()[0]) == {(7,): 1, (0,): 2, (9,): 3, (4,): 4}


def test_pscalar_keeps_the_parcels(tmp_path):
    models = create_brain_models()
    parcels = [("V1 <&>", models[:2]), ("001", models[3:7]), ("a/b", models[9:])]
    axis = cifti2.ParcelsAxis.from_brain_models(parcels)
    assert not export_values(tmp_path, [CiftiGrid(axis)], target=["a/b", "V1 <&>"])
    image = nibabel.load(tmp_path / "brain/scores.pscalar.nii")
    assert (image.nifti_header["intent_code"], image.header.get_axis(1)) == (3008, axis)
    assert get_finite_values(image.get_fdata()[0]) == {(2,): 1, (0,): 2}


def test_real_grayordinates_return_to_their_columns(real_data, tmp_path):
    path = real_data / "format_samples/cifti/S1200.sulc_MSMAll.32k_fs_LR.dscalar.nii"
    axis = load_image(path).header.get_axis(1)
    columns = np.random.default_rng(0).permutation(len(axis))[:5000]
    labels = {"structure": axis.name[columns], "vertex": axis.vertex[columns]}
    assert not export_values(tmp_path, [CiftiGrid(axis)], **labels)
    image = nibabel.load(tmp_path / "brain/scores.dscalar.nii")
    assert image.header.get_axis(1) == axis
    expected = {(column,): index + 1 for index, column in enumerate(columns)}
    assert get_finite_values(image.get_fdata()[0]) == expected
