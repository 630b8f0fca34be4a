"""Masks, ROIs and target tables, on files that nibabel, NumPy and SciPy write."""

from pathlib import PurePath

import nibabel
import numpy as np
import pytest
import scipy.io
import scipy.ndimage
from nibabel import cifti2, gifti
from nibabel.freesurfer.io import write_annot

from datamodules import InputError
from datamodules.readers.betas.files import open_betas
from datamodules.readers.betas.hemispheres import find_hemisphere, remove_hemisphere
from datamodules.readers.betas.images import load_image
from datamodules.readers.betas.label_names import get_file_roi_name
from datamodules.readers.betas.store import load_betas
from datamodules.readers.betas.targets import select_targets

AFFINE = np.array([[-2, 0, 0, 90], [0, 2, 0.1, -126], [0, 0, 2.5, -72], [0, 0, 0, 1]])
SHAPE = (4, 5, 3)
TRIAL_COUNT = 6


def create_betas(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, TRIAL_COUNT)).astype(np.float32)


def create_labels(labels_by_voxel, shape=SHAPE):
    labels = np.zeros(shape)
    for voxel, label in labels_by_voxel.items():
        labels[voxel] = label
    return labels


def save_volume(path, values, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(np.asarray(values, np.float32), affine), path)


def save_surface(path, values, structure=None, names=None):
    """Save (n_vertices,) or (n_vertices, n_maps) values, as labels if there are `names`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = np.asarray(values, np.int32 if names else np.float32).reshape(len(values), -1).T
    image = gifti.GiftiImage(darrays=[gifti.GiftiDataArray(column) for column in columns])
    if structure:
        image.meta["AnatomicalStructurePrimary"] = structure
    for key, name in (names or {}).items():
        image.labeltable.labels.append(gifti.GiftiLabel(key))
        image.labeltable.labels[-1].label = name
    nibabel.save(image, path)


def save_cifti(path, values, axis, names=None):
    """Save (n_locations,) or (n_locations, n_maps) values, as labels if there are `names`."""
    rows = np.asarray(values, np.float32).reshape(len(axis), -1).T
    map_axis = cifti2.ScalarAxis([""] * len(rows))
    if names:
        table = {key: (name, (0, 0, 0, 1)) for key, name in names.items()}
        map_axis = cifti2.LabelAxis(["atlas"], [table])
    nibabel.Cifti2Image(rows, (map_axis, axis)).to_filename(path)


def save_label(path, vertices, subject=""):
    lines = [f"#!ascii label  , from subject {subject} vox2ras=TkReg", str(len(vertices))]
    path.write_text("\n".join([*lines, *(f"{each}  1.0 2.0 3.0 0.0" for each in vertices), ""]))


def create_axis(left, right, voxels=None, vertex_count=10):
    axis = cifti2.BrainModelAxis.from_surface(left, vertex_count, "CortexLeft")
    axis += cifti2.BrainModelAxis.from_surface(right, vertex_count, "CortexRight")
    for name, rows in (voxels or {}).items():
        axis += cifti2.BrainModelAxis(name, np.array(rows), affine=AFFINE, volume_shape=SHAPE)
    return axis


def select(root, *runs, mask="", rois=""):
    """Select from `runs`, each a glob of one run's files."""
    blocks = [[open_betas(path) for path in sorted(root.glob(run), reverse=True)] for run in runs]
    mask_paths, roi_paths = (sorted(root.glob(glob)) if glob else [] for glob in (mask, rois))
    return select_targets(root, blocks, mask_paths, roi_paths)


def read_selected(selection):
    """Return the (n_targets, n_trials) betas."""
    return np.asarray(load_betas(selection.blocks, selection.locations).sources[0]).T


def get_rois(selection):
    targets = selection.targets
    return {target: roi for target, roi in zip(targets.target, targets.roi, strict=True) if roi}


def has_note(selection, text):
    return any(text in note for note in selection.notes)


@pytest.fixture
def volume_root(tmp_path):
    save_volume(tmp_path / "betas.nii", create_betas(*SHAPE))
    return tmp_path


@pytest.fixture
def surface_root(tmp_path):
    for seed, side in enumerate("LR"):
        save_surface(tmp_path / f"hemi-{side}_betas.func.gii", create_betas(10, seed=seed))
    return tmp_path


@pytest.mark.parametrize(
    ("path", "hemisphere", "remainder"),
    [
        ("sub-01_hemi-L_betas.func.gii", "lh", "sub-01_betas.func.gii"),
        ("rh.betas.mgh", "rh", "betas.mgh"),
        ("S1.R.betas.32k_fs_LR.func.gii", "rh", "S1.betas.32k_fs_LR.func.gii"),
        ("betas_left.gii", "lh", "betas.gii"),
        ("rh/betas.gii", "rh", "betas.gii"),
        ("RH/betas-lh.gii", "lh", "betas.gii"),
        ("sub-RH_task-left_flh.gii", "", "sub-RH_task-left_flh.gii"),
    ],
)
def test_hemisphere_markers(path, hemisphere, remainder):
    assert (find_hemisphere(path), remove_hemisphere(path)) == (hemisphere, remainder)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("sub-01/sub-01_space-T1w_label-V1_desc-prf_mask.nii.gz", "V1"),
        ("sub-01_hemi-L_roi-FFA-1_mask.shape.gii", "FFA-1"),
        ("lh.V1_exvivo.thresh.label", "V1_exvivo.thresh"),
        ("rois/subj02_V1_mask.nii", "V1"),
        ("PPA/mask.nii.gz", "PPA"),
        ("roi_1.nii", "roi_1"),
        ("sub-01_mask.nii", "mask"),
    ],
)
def test_roi_names_of_files(path, expected):
    assert get_file_roi_name(PurePath(path)) == expected


@pytest.mark.parametrize("seed", range(4))
def test_voxels_and_rois_match_direct_indexing(tmp_path, seed):
    generator = np.random.default_rng(seed)
    shape = generator.integers(2, 7, 3)
    betas, mask = create_betas(*shape), generator.choice([np.nan, -1, 0, 1, 7.5], shape)
    rois = {name: generator.random(shape) < 0.5 for name in ("A", "B", "C")}
    for name, values in {"betas": betas, "mask": mask, **rois}.items():
        save_volume(tmp_path / f"{name}.nii", values)
    selection = select(tmp_path, "betas.nii", mask="mask.nii", rois="?.nii")
    voxels = list(map(tuple, np.argwhere(mask > 0)))
    assert list(selection.targets.target) == [f"{x}_{y}_{z}" for x, y, z in voxels]
    actual = [set(roi.split(";")) - {""} for roi in selection.targets.roi]
    assert actual == [{name for name in rois if rois[name][voxel]} for voxel in voxels]
    np.testing.assert_array_equal(read_selected(selection), betas[mask > 0])


def test_without_a_mask_the_targets_are_the_locations_with_data(tmp_path):
    betas = create_betas(*SHAPE)
    betas[0], betas[1] = 0, np.nan
    save_volume(tmp_path / "betas.nii", betas)
    save_volume(tmp_path / "labels.nii", create_labels({(0, 0, 0): 1, (2, 0, 0): 2}))
    selection = select(tmp_path, "betas.nii", rois="labels.nii")
    assert list(selection.locations[0]) == list(range(30, 60))
    assert get_rois(selection) == {"2_0_0": "2"}
    assert has_note(selection, "30 of 60")
    assert has_note(selection, "contain no target: 1.")


def test_masks_of_runs_intersect_and_other_masks_unite(volume_root):
    voxels = {"run-1_mask": (0, 1), "run-2_mask": (1, 2), "V1_mask": (3,)}
    for name, rows in voxels.items():
        save_volume(volume_root / f"{name}.nii", create_labels({(x, 0, 0): 1 for x in rows}))
    selection = select(volume_root, "betas.nii", mask="*_mask.nii")
    assert list(selection.targets.target) == ["1_0_0", "3_0_0"]
    assert has_note(selection, "intersected")
    assert has_note(selection, "union")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros(SHAPE), "selects no location"),
        (np.full(SHAPE, 0.7), "not integers, such as 0.7"),
        (np.ones((*SHAPE, 2)), "several volumes"),
        (np.ones((3, 5, 4)), r"mask.nii has a volume of 3 x 5 x 4 .*betas.nii has .* 4 x 5 x 3"),
    ],
)
def test_invalid_masks(volume_root, values, message):
    save_volume(volume_root / "mask.nii", values)
    with pytest.raises(InputError, match=message):
        select(volume_root, "betas.nii", mask="mask.nii")


@pytest.mark.parametrize("role", ["run", "mask", "rois"])
@pytest.mark.parametrize(("entry", "change"), [((0, 3), 0.1), ((0, 0), 4), ((0, 3), 1e-4)])
def test_affines_must_agree_beyond_rounding(volume_root, role, entry, change):
    affine = AFFINE.copy()
    affine[entry] += change
    save_volume(volume_root / "other.nii", np.ones(SHAPE), affine)
    runs, settings = (["other.nii"], {}) if role == "run" else ([], {role: "other.nii"})
    if change < 0.01:
        assert len(select(volume_root, "betas.nii", *runs, **settings).targets) == 60
        return
    with pytest.raises(InputError, match=r"other.nii has the affine .*betas.nii has the affine"):
        select(volume_root, "betas.nii", *runs, **settings)


@pytest.mark.parametrize(
    ("image", "table", "text"),
    [
        ("atlas.nii.gz", "atlas.tsv", "index\tname\n5\tface area\n2\tV1\n9\tUnknown\n"),
        (
            "sub-1/sub-1_desc-a_dseg.nii",
            "desc-a_dseg.tsv",
            "name\tindex\nV1\t2\nface area\t5\nnone\t9",
        ),
        ("lh.atlas.nii", "atlas.nii.ctab", "0 Unknown\n2 V1\n5 face area\n9 Medial_wall\n"),
        (
            "atlas.nii",
            "atlas_LUT.txt",
            "# R G B A\n\n2 V1 1 2 3 0\n5 face area 4 5 6 0\n9 ??? 0 0 0 0",
        ),
    ],
)
def test_name_tables(volume_root, image, table, text):
    labels = create_labels({(0, 0, 0): 2, (1, 0, 0): 5, (2, 0, 0): 9, (3, 0, 0): 4})
    save_volume(volume_root / image, labels)
    (volume_root / table).write_text(text)
    (volume_root / "desc-b_dseg.tsv").write_text("index\tname\n2\twrong\n")
    selection = select(volume_root, "betas.nii", rois=image)
    assert get_rois(selection) == {"0_0_0": "V1", "1_0_0": "face area", "3_0_0": "4"}
    assert has_note(selection, "no name for the labels 4")


@pytest.mark.parametrize(
    ("table", "text", "message"),
    [
        ("atlas.tsv", "index\tname\n0\tV1\n1\tV2\n", "probably shifted"),
        ("atlas.tsv", "index\tname\n1\tV1\n1\tV2\n", "line 3: the index 1"),
        ("atlas.ctab", "# Empty\n", "names no label"),
        ("atlas.ctab", "1 V1\nV2\n", "line 2: expected a label and a name"),
    ],
)
def test_invalid_name_tables(volume_root, table, text, message):
    save_volume(volume_root / "atlas.nii", create_labels({(0, 0, 0): 1, (1, 0, 0): 2}))
    (volume_root / table).write_text(text)
    with pytest.raises(InputError, match=message):
        select(volume_root, "betas.nii", rois="atlas.nii")


def test_rois_of_different_atlases_stay_distinct(volume_root):
    for y, name in enumerate("abcd"):
        save_volume(volume_root / f"{name}.nii", create_labels({(0, y, 0): 1, (1, y, 0): 2}))
    (volume_root / "c.tsv").write_text("index\tname\n1\tV1\n2\tV2\n")
    (volume_root / "d.tsv").write_text("index\tname\n1\tV1\n2\tV3;V4\n")
    actual = get_rois(select(volume_root, "betas.nii", rois="?.nii"))
    assert list(actual.values()) == ["a_1", "b_1", "c_V1", "d_V1", "a_2", "b_2", "V2", "V3,V4"]


def test_stack_of_masks(volume_root):
    layers = [create_labels({(0, 0, 0): 1}), create_labels({(0, 0, 0): 1, (1, 0, 0): 1})]
    save_volume(volume_root / "stack.nii", np.stack(layers, -1))
    actual = get_rois(select(volume_root, "betas.nii", rois="stack.nii"))
    assert actual == {"0_0_0": "stack_1;stack_2", "1_0_0": "stack_2"}
    (volume_root / "stack.tsv").write_text("index\tname\n0\tV1\n1\tearly\n")
    actual = get_rois(select(volume_root, "betas.nii", rois="stack.nii"))
    assert actual == {"0_0_0": "V1;early", "1_0_0": "early"}


def test_volume_masks_of_hemispheres_share_a_name(volume_root):
    save_volume(volume_root / "lh.V1.nii", create_labels({(0, 0, 0): 1}))
    save_volume(volume_root / "rh.V1.nii", create_labels({(3, 0, 0): 255}))
    (volume_root / "V1.txt").write_text("Drawn on the polar angle map")
    selection = select(volume_root, "betas.nii", mask="?h.V1.nii", rois="?h.V1.nii")
    assert selection.targets.to_numpy().tolist() == [["0_0_0", "lh", "V1"], ["3_0_0", "rh", "V1"]]


def test_surface_atlases(surface_root):
    colors = np.array([[25, 5, 25, 0], [1, 2, 3, 0], [9, 8, 7, 0]])
    labels = np.array([0, 1, 2, -1, *[0] * 6])
    write_annot(surface_root / "lh.roi.annot", labels, colors, ["unknown", "V1", "V2"])
    names = {0: "???", 3: "V2", 8: "R_Medial_Wall"}
    save_surface(surface_root / "rh.roi.label.gii", [8, 0, 0, 0, 3, *[0] * 5], names=names)
    save_label(surface_root / "lh.FFA_roi.label", [9, 2])
    image = nibabel.MGHImage(np.eye(10, dtype=np.float32)[7].reshape(-1, 1, 1), np.eye(4))
    nibabel.save(image, surface_root / "rh.FFA_roi.mgz")
    selection = select(surface_root, "*betas*", rois="*roi*")
    expected = {"lh.1": "V1", "lh.2": "FFA;V2", "lh.9": "FFA", "rh.4": "V2", "rh.7": "FFA"}
    assert get_rois(selection) == expected
    assert list(selection.targets.vertex) == [*range(10)] * 2
    assert "space" not in selection.targets
    expected_betas = np.vstack([create_betas(10), create_betas(10, seed=1)])
    np.testing.assert_array_equal(read_selected(selection), expected_betas)


def test_mask_of_one_hemisphere(surface_root):
    save_surface(surface_root / "mask.shape.gii", np.eye(10)[3], "CortexRight")
    selection = select(surface_root, "*betas*", mask="mask*")
    assert list(selection.targets.target) == ["rh.3"]
    assert has_note(selection, "10 lh vertices")
    np.testing.assert_array_equal(read_selected(selection), create_betas(10, seed=1)[[3]])


@pytest.mark.parametrize(
    ("betas", "name", "structure", "vertex_count", "message"),
    [
        ("*betas*", "roi.gii", None, 10, "hemisphere of .*roi.gii is unknown"),
        ("*betas*", "lh.roi.gii", "CortexRight", 10, "names the hemisphere lh, but its metadata"),
        ("*betas*", "lh.roi.gii", None, 11, "roi.gii has 11 lh vertices, but .*L_betas"),
        ("*L_betas*", "rh.roi.gii", None, 10, "roi.gii has 10 rh vertices, but .*L_betas"),
    ],
)
def test_invalid_surface_rois(surface_root, betas, name, structure, vertex_count, message):
    save_surface(surface_root / name, np.ones(vertex_count), structure)
    with pytest.raises(InputError, match=message):
        select(surface_root, betas, rois=name)


def test_hemispheres_of_runs_and_rois(surface_root):
    for side in "lr":
        save_label(surface_root / f"{side}h.V1.label", [1])
    selection = select(surface_root, "*R_betas*", rois="*.label")
    assert get_rois(selection) == {"rh.1": "V1"}
    assert has_note(selection, "lh.V1.label was not used")
    save_surface(surface_root / "unknown.gii", create_betas(10))
    assert select(surface_root, "unknown.gii").targets.target[3] == "3"
    assert get_rois(select(surface_root, "unknown.gii", rois="lh.V1.label")) == {"lh.1": "V1"}
    with pytest.raises(InputError, match=r"hemisphere of .*unknown.gii is unknown"):
        select(surface_root, "unknown.gii", rois="*.label")
    with pytest.raises(InputError, match=r"R_betas.*rh vertices, but .*L_betas"):
        select(surface_root, "*L_betas*", "*R_betas*")
    with pytest.raises(InputError, match="same hemispheres"):
        select(surface_root, "*betas*", "*R_betas*")


@pytest.mark.parametrize(
    ("name", "vertex_count", "expected"),
    [
        ("lh.betas.gii", 10_242, "fsaverage5"),
        ("lh.betas.gii", 32_492, "fsLR"),
        ("lh.betas.gii", 163_842, ""),
        ("L.betas.164k_fs_LR.gii", 163_842, "fsLR"),
        ("fsaverage/lh.betas.gii", 163_842, "fsaverage"),
        ("hemi-L_space-fsaverage_den-10k.gii", 10_242, "fsaverage5"),
        ("hemi-L_space-fsaverage.gii", 1_000, ""),
        ("alternative/hemi-L_space-T1w.gii", 10_242, "fsaverage5"),
        ("hemi-L_space-fsnative.gii", 10_242, "fsnative"),
        ("hemi-L_space-onavg.gii", 10_242, "onavg"),
    ],
)
def test_space(tmp_path, name, vertex_count, expected):
    save_surface(tmp_path / name, np.ones(vertex_count))
    save_label(tmp_path / "lh.mask.label", [5])
    selection = select(tmp_path, name, mask="lh.mask.label")
    assert selection.grids[0].space == selection.targets.get("space", [""])[0] == expected


def test_rois_of_another_mesh_are_an_error(tmp_path):
    save_surface(tmp_path / "lh.betas.gii", np.ones(10_242))
    save_label(tmp_path / "lh.native.label", [5], "subj01")
    save_label(tmp_path / "lh.large.label", [20_000], "fsaverage")
    for name in ("lh.native.label", "lh.large.label"):
        with pytest.raises(InputError, match=f"{name} has .*betas.gii has 10,242 fsaverage5"):
            select(tmp_path, "lh.betas.gii", rois=name)


def test_cifti_matches_by_structure_and_position(tmp_path):
    voxels = {"ThalamusLeft": [[3, 1, 0], [0, 2, 1]], "BrainStem": [[1, 1, 1]]}
    betas = create_betas(8)
    save_cifti(tmp_path / "betas.dscalar.nii", betas, create_axis([2, 5, 9], [0, 5], voxels))
    targets = select(tmp_path, "betas*").targets
    assert list(targets.target[2:]) == ["lh.9", "rh.0", "rh.5", "3_1_0", "0_2_1", "1_1_1"]
    assert list(targets.roi[4:]) == ["", "thalamus", "thalamus", "brain_stem"]
    assert list(targets.hemisphere[4:]) == ["rh", "lh", "lh", ""]

    axis, names = create_axis(range(10), range(10)), {0: "???", 1: "V1", 2: "V2"}
    save_cifti(tmp_path / "roi.dlabel.nii", np.eye(20)[5] + 2 * np.eye(20)[15], axis, names)
    save_surface(tmp_path / "rh.MT_roi.gii", np.eye(10)[5])
    save_volume(tmp_path / "LGN_roi.nii", create_labels({(0, 2, 1): 1}))
    axis = create_axis([5, 7], [5], {"ThalamusLeft": [[0, 2, 1], [3, 1, 0]]})
    save_cifti(tmp_path / "mask.dscalar.nii", [1, 1, 1, 1, 0], axis)
    selection = select(tmp_path, "betas*", mask="mask*", rois="*roi*")
    assert get_rois(selection) == {"lh.5": "V1", "rh.5": "MT;V2", "0_2_1": "LGN"}
    np.testing.assert_array_equal(read_selected(selection), betas[[1, 4, 6]])

    save_cifti(tmp_path / "run2.dscalar.nii", betas, create_axis([2, 5, 8], [0, 5], voxels))
    with pytest.raises(InputError, match=r"run2.dscalar.nii has 8 .*betas.dscalar.nii has as many"):
        select(tmp_path, "betas*", "run2*")
    save_cifti(tmp_path / "fine.dscalar.nii", [1, 1], create_axis([2], [0], vertex_count=20))
    with pytest.raises(InputError, match=r"fine.dscalar.nii has 20 lh vertices, but .*betas"):
        select(tmp_path, "betas*", mask="fine*")


def test_cifti_atlas_on_gifti_betas(surface_root):
    save_cifti(surface_root / "a.dlabel.nii", [1, 0, 1], create_axis([4, 6], [8]), {1: "V1"})
    assert get_rois(select(surface_root, "*betas*", rois="a.*")) == {"lh.4": "V1", "rh.8": "V1"}


def test_cifti_roi_may_name_one_hemisphere_but_not_label_a_volume(volume_root):
    axis = create_axis([4], [8], {"BrainStem": [[1, 1, 1]]})
    save_cifti(volume_root / "betas.dscalar.nii", create_betas(3), axis)
    save_cifti(volume_root / "L_V1.dscalar.nii", [1, 0, 0], axis)
    assert get_rois(select(volume_root, "betas.dscalar.nii", rois="L_*")) == {"lh.4": "V1"}
    with pytest.raises(InputError, match=r"3 CIFTI grayordinates, but .*betas.nii has a volume"):
        select(volume_root, "betas.nii", rois="L_*")


def test_annotation_with_unused_indices_and_an_unlisted_color(surface_root):
    # nibabel writes neither, so this follows FreeSurfer's version 2 color table.
    def pack_integers(*values):
        return np.array(values, ">i4").tobytes()

    content = pack_integers(10, *np.ravel(list(enumerate([7, 6, 5, *[0] * 7]))), 1, -2, 9, 1)
    content += b"\0" + pack_integers(3)
    for index, name, red in [(0, b"Unknown\0", 0), (3, b"V1\0", 5), (8, b"V2\0", 7)]:
        content += pack_integers(index, len(name)) + name + pack_integers(red, 0, 0, 0)
    (surface_root / "lh.atlas.annot").write_bytes(content)
    assert get_rois(select(surface_root, "*betas*", rois="*.annot")) == {"lh.0": "V2", "lh.2": "V1"}


def test_parcels(tmp_path):
    dense_axis = create_axis([0, 1], [2])
    axis = cifti2.ParcelsAxis.from_brain_models([("V1", dense_axis[:2]), ("MT", dense_axis[2:])])
    save_cifti(tmp_path / "betas.pscalar.nii", create_betas(2), axis)
    assert select(tmp_path, "betas*").targets.to_numpy().tolist() == [["V1", "lh"], ["MT", "rh"]]
    save_cifti(tmp_path / "mask.dscalar.nii", np.ones(3), dense_axis)
    with pytest.raises(InputError, match=r"3 CIFTI grayordinates, but .* 2 CIFTI parcels"):
        select(tmp_path, "betas*", mask="mask*")


def save_glmsingle(path, betas):
    """Save a volume, or (n_locations, n_trials) as GLMsingle's (n_locations, 1, 1, n_trials)."""
    contents = {"betasmd": betas[:, None, None] if betas.ndim == 2 else betas}
    if path.suffix == ".mat":
        scipy.io.savemat(path, contents)
    else:
        np.save(path, contents)


def flatten_masked(betas, mask, order):
    return betas.reshape(-1, betas.shape[-1], order=order)[mask.ravel(order)]


@pytest.mark.parametrize(("name", "order"), [("betas.npy", "C"), ("betas.mat", "F")])
@pytest.mark.parametrize("layout", ["volume", "flattened", "masked"])
def test_glmsingle_takes_the_grid_of_the_mask(tmp_path, name, order, layout):
    betas, mask = create_betas(*SHAPE), np.random.default_rng(0).random(SHAPE) < 0.5
    stored = flatten_masked(betas, mask | (layout == "flattened"), order)
    save_glmsingle(tmp_path / name, betas if layout == "volume" else stored)
    save_volume(tmp_path / "mask.nii", mask)
    selection = select(tmp_path, name, mask="mask.nii")
    np.testing.assert_array_equal(read_selected(selection), betas[mask])
    np.testing.assert_allclose(selection.grids[0].affine, AFFINE, rtol=1e-6)
    assert has_note(selection, "no affine" if layout == "volume" else "do not confirm")


@pytest.mark.parametrize(
    ("order", "structure"), [("C", "smooth"), ("F", "smooth"), ("F", "independent"), ("C", "slabs")]
)
def test_only_spatial_smoothness_overrides_the_order(tmp_path, order, structure):
    shape, generator = (6, 21, 17), np.random.default_rng(0)
    betas = generator.normal(size=(*shape, 40))
    if structure == "smooth":
        betas = scipy.ndimage.gaussian_filter(betas, (0.6, 0.6, 0.6, 0))
    elif structure == "slabs":
        betas += 2 * generator.normal(size=(6, 1, 1, 40))
    mask = scipy.ndimage.gaussian_filter(generator.normal(size=shape), 2) > -0.03
    stored = flatten_masked(betas.astype(np.float32), mask, order)
    save_glmsingle(tmp_path / "betas.npy", stored)
    save_volume(tmp_path / "mask.nii", mask)
    selection = select(tmp_path, "betas.npy", mask="mask.nii")
    expected = betas[mask] if structure == "smooth" else stored
    np.testing.assert_allclose(read_selected(selection), expected, rtol=1e-6)
    assert has_note(selection, "do not confirm") == (structure != "smooth")


def test_vectors_on_surfaces_and_without_geometry(tmp_path):
    betas = create_betas(20)
    save_surface(tmp_path / "lh.mask.gii", np.eye(10)[[2, 4]].sum(0))
    save_surface(tmp_path / "rh.mask.gii", np.eye(10)[1])
    save_cifti(tmp_path / "mask.dscalar.nii", [0, 1, 1, 1], create_axis([0, 2, 4], [1]))
    files = {"all": betas, "masked": betas[[2, 4, 11]], "lh.b": betas[:10], "rh.b": betas[10:]}
    for name, values in files.items():
        save_glmsingle(tmp_path / f"{name}.npy", values)
    cases = [(name, "*.gii") for name in ("all.npy", "masked.npy", "?h.b.npy")]
    for name, mask in [*cases, ("masked.npy", "*.nii")]:
        selection = select(tmp_path, name, mask=mask)
        assert list(selection.targets.target) == ["lh.2", "lh.4", "rh.1"]
        np.testing.assert_array_equal(read_selected(selection), betas[[2, 4, 11]])
    assert list(select(tmp_path, "masked.npy").targets.target) == ["0", "1", "2"]
    assert select(tmp_path, "?h.b.npy").targets.target[12] == "rh.2"
    with pytest.raises(InputError, match=r"all.npy has 20 locations, but .*nii selects 3 of 4"):
        select(tmp_path, "all.npy", mask="*.nii")


def test_real_cifti_files(real_data):
    root = real_data / "format_samples" / "cifti"
    with pytest.raises(InputError, match="not integers"):
        select(root, "test_mask*", mask="S1200.sulc*")
    # This mask is a map of cortical thickness, which is above 1 mm everywhere.
    selection = select(root, "S1200.sulc*", mask="test_mask*")
    [sulc], [mask] = (np.asarray(load_image(path).dataobj) for path in sorted(root.glob("*.nii")))
    axis = selection.grids[0].axis[mask > 0]
    assert len(axis) == 59_412
    assert set(selection.targets.space) == {"fsLR"}
    assert list(selection.targets.vertex) == list(axis.vertex)
    assert list(selection.targets.hemisphere == "lh") == ["LEFT" in name for name in axis.name]
    np.testing.assert_array_equal(read_selected(selection)[:, 0], sulc[mask > 0])
