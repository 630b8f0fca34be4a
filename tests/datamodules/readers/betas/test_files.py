"""Each format's values, from files that its makers' libraries wrote, and from real samples."""

import base64
import gzip
import pickle
import re
import struct
from functools import partial
from xml.etree import ElementTree

import h5py
import hdf5storage
import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel import cifti2, gifti
from scipy.io import loadmat, savemat

from datamodules import InputError
from datamodules.grids import CiftiGrid, SurfaceGrid, VectorGrid, VolumeGrid
from datamodules.readers.betas import base, hdf5, streams
from datamodules.readers.betas import gifti as gifti_reader
from datamodules.readers.betas.files import open_betas
from datamodules.readers.betas.images import load_image
from datamodules.readers.betas.store import find_measured_locations
from datamodules.simulators.betas_files import write_betas
from tests.helpers import DirectoryCreatingPickle, truncate_file

VOLUMES = np.random.default_rng(0).normal(size=(5, 4, 3, 7)).astype(np.float32)
VOLUMES[1, 2], VOLUMES[4, 0, 1], VOLUMES[0, 3, 2, :-1] = 0, np.nan, 0
VECTORS = VOLUMES.reshape(-1, 7)
AFFINE = np.array([[-2.0, 0, 0, 9], [0, 2, 0, -7], [0, 0, 3, 4], [0, 0, 0, 1]])
BRAIN_MODELS = cifti2.BrainModelAxis.from_surface(
    np.arange(0, 80, 2), 80, "CortexLeft"
) + cifti2.BrainModelAxis.from_mask(np.ones((5, 2, 2)), "ThalamusLeft", AFFINE)
PARCELS = cifti2.ParcelsAxis.from_brain_models(
    [(f"parcel{index}", BRAIN_MODELS[index : index + 1]) for index in range(60)]
)


@pytest.fixture
def small_tiles(monkeypatch):
    for module in (base, hdf5, streams):
        monkeypatch.setattr(module, "TILE_VALUES", 130)
    monkeypatch.setattr(streams, "_MIN_TILE_LOCATIONS", 1)
    monkeypatch.setattr(streams, "CHUNK_BYTES", 108)
    monkeypatch.setattr(gifti_reader, "CHUNK_BYTES", 108)
    monkeypatch.setattr(gifti_reader, "_MARKUP_BYTES", 37)


def read_values(path, locations=None):
    file = open_betas(path)
    locations = np.arange(file.grid.location_count) if locations is None else locations
    output = np.full((file.trial_count, len(locations)), -99, np.float32)
    file.read_betas(locations, output)
    return output


def save_nifti(path, image_class=nibabel.Nifti1Image, dtype="<f4", shape=VOLUMES.shape):
    header = image_class.header_class(endianness=dtype[0])
    image_class(VOLUMES.reshape(shape), AFFINE, header, dtype=dtype).to_filename(path)


def save_cifti(path, trial_axis, axis):
    cifti2.Cifti2Image(VECTORS.T, (trial_axis, axis)).to_filename(path)


def save_gifti(path, arrays=VECTORS.T, **options):
    image = gifti.GiftiImage(darrays=[gifti.GiftiDataArray(array, **options) for array in arrays])
    image.to_filename(path)


def save_gifti_text(path, encoding, get_attributes, get_data):
    """Write big-endian arrays in layouts that nibabel reads, but does not write."""
    arrays = (
        '<DataArray Intent="NIFTI_INTENT_NONE" DataType="NIFTI_TYPE_FLOAT32" Dimensionality="1" '
        f'Dim0="60" ArrayIndexingOrder="RowMajorOrder" Endian="GIFTI_ENDIAN_BIG" '
        f'Encoding="{encoding}" '
        f"{get_attributes(index)}>\n{get_data(trial.astype('>f4').tobytes())}</DataArray>\n"
        for index, trial in enumerate(VECTORS.T)
    )
    comment = "<!-- <Data> -->"
    path.write_text(f'<GIFTI NumberOfDataArrays="7">{comment}{"".join(arrays)}</GIFTI>')
    np.testing.assert_array_equal(nibabel.load(path).agg_data(), VECTORS.T)


def save_wrapped_gifti(path):
    def encode(content):
        return f"<Data>\n  {base64.encodebytes(content).decode()}  </Data>"

    save_gifti_text(path, "Base64Binary", lambda _: "", encode)


def save_external_gifti(path):
    path.with_suffix(".dat").write_bytes(VECTORS.T.astype(">f4").tobytes())
    attributes = f'ExternalFileName="{path.stem}.dat" ExternalFileOffset="{{}}"'
    save_gifti_text(
        path,
        "ExternalFileBinary",
        lambda index: attributes.format(240 * index),
        lambda _: "<Data/>",
    )


def create_outputs(betas, name="betasmd"):
    """Return variables of the kinds that GLMsingle saves, before and after the betas."""
    before = {"HRFindex": np.ones((5, 4, 3), int), "pcnum": np.int64(2)}
    return {**before, "pcregressors": [np.ones((3, 2))] * 2, name: betas, "R2": np.ones(3)}


def save_pickle(path, betas=VOLUMES, protocol=None, module=b"numpy._core"):
    content = create_outputs(betas) | {"xvaltrend": None}
    if protocol is None:
        return np.save(path, content)
    with path.open("wb") as file:
        header = {"descr": "|O", "fortran_order": False, "shape": ()}
        np.lib.format.write_array_header_1_0(file, header)
        return file.write(pickle.dumps(np.array(content), protocol).replace(b"numpy._core", module))


def save_hdf5(path, betas=VOLUMES, **options):
    with h5py.File(path, "w") as file:
        file.update(create_outputs(h5py.Empty("f"), "xvaltrend"))
        file.create_dataset("betasmd", data=betas, **options)


def save_mat(path, betas=VOLUMES, **options):
    savemat(path, create_outputs(betas, "modelmd") | {"opt": {"a": "text"}}, **options)


def save_mat73(path, betas=VOLUMES, **options):
    options = hdf5storage.Options(store_python_metadata=False, matlab_compatible=True, **options)
    hdf5storage.writes({"modelmd": betas, "R2": np.ones(3)}, filename=str(path), options=options)


def save_contiguous_mat73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["modelmd"] = VOLUMES.T


SCALARS, SERIES = cifti2.ScalarAxis(list("abcdefg")), cifti2.SeriesAxis(0, 1, 7)
VOLUME_WRITERS = {
    "plain.nii": save_nifti,
    "compressed.nii.gz": save_nifti,
    "big_endian.nii": partial(save_nifti, dtype=">f8"),
    "nifti2.nii.gz": partial(save_nifti, image_class=nibabel.Nifti2Image),
    "pair.img": partial(save_nifti, image_class=nibabel.Nifti1Pair),
    "afni.nii": partial(save_nifti, shape=(5, 4, 3, 1, 7)),
    "volume.mgz": lambda path: nibabel.MGHImage(VOLUMES, AFFINE).to_filename(path),
    "dict.npy": save_pickle,
    "numpy1.npy": partial(save_pickle, protocol=3, module=b"numpy.core"),
    "protocol5.npy": partial(save_pickle, protocol=5),
    "fortran.npy": partial(save_pickle, betas=np.asfortranarray(VOLUMES, ">f8")),
    "fortran5.npy": partial(save_pickle, betas=np.asfortranarray(VOLUMES), protocol=5),
    "array.npy": lambda path: np.save(path, VOLUMES),
    "contiguous.hdf5": save_hdf5,
    "by_voxel.hdf5": partial(save_hdf5, chunks=(1, 1, 1, 7)),
    "by_trial.h5": partial(save_hdf5, chunks=(5, 4, 3, 1), compression="gzip"),
    "cubes.hdf5": partial(save_hdf5, chunks=(3, 3, 2, 4)),
    "v6.mat": save_mat,
    "v7.mat": partial(save_mat, betas=VOLUMES.astype(float), do_compression=True),
    "v73.mat": partial(save_mat73, compress=False),
    "v73_contiguous.mat": save_contiguous_mat73,
    "v73_compressed.mat": partial(save_mat73, compress_size_threshold=0),
}
MASKED = VECTORS[:, None, None]
OTHER_WRITERS = {
    "masked.npy": (partial(save_pickle, betas=MASKED), VectorGrid(60, "C")),
    "matrix.npy": (partial(save_pickle, betas=VECTORS), VectorGrid(60, "C")),
    "masked.hdf5": (partial(save_hdf5, betas=MASKED, chunks=(9, 1, 1, 3)), VectorGrid(60, "C")),
    "masked.mat": (partial(save_mat, betas=MASKED, do_compression=True), VectorGrid(60, "F")),
    "masked73.mat": (
        partial(save_mat73, betas=MASKED, compress_size_threshold=0),
        VectorGrid(60, "F"),
    ),
    "matrix73.mat": (partial(save_mat73, betas=VECTORS), VectorGrid(60, "F")),
    "lh.mgh": (lambda path: nibabel.MGHImage(MASKED, AFFINE).to_filename(path), SurfaceGrid(60)),
    "gzip.func.gii": (save_gifti, SurfaceGrid(60)),
    "base64.func.gii": (partial(save_gifti, encoding="B64BIN"), SurfaceGrid(60)),
    "rows.func.gii": (partial(save_gifti, arrays=[VECTORS]), SurfaceGrid(60)),
    "columns.gii": (partial(save_gifti, arrays=[VECTORS], ordering="F"), SurfaceGrid(60)),
    "wrapped.gii": (save_wrapped_gifti, SurfaceGrid(60)),
    "external.gii": (save_external_gifti, SurfaceGrid(60)),
    "a.dscalar.nii": (partial(save_cifti, trial_axis=SCALARS, axis=BRAIN_MODELS), BRAIN_MODELS),
    "a.dtseries.nii": (partial(save_cifti, trial_axis=SERIES, axis=BRAIN_MODELS), BRAIN_MODELS),
    "a.pscalar.nii": (partial(save_cifti, trial_axis=SCALARS, axis=PARCELS), PARCELS),
    "a.ptseries.nii": (partial(save_cifti, trial_axis=SERIES, axis=PARCELS), PARCELS),
}
WRITERS = VOLUME_WRITERS | {name: writer for name, (writer, _) in OTHER_WRITERS.items()}


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_saved_grid_and_values(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    grid = open_betas(path).grid
    if name in VOLUME_WRITERS:
        assert grid.shape == (5, 4, 3)
        assert (grid.affine is None) == (path.suffix in (".npy", ".hdf5", ".h5", ".mat"))
    else:
        assert getattr(grid, "axis", grid) == OTHER_WRITERS[name][1]
    for locations in (np.arange(60), np.random.default_rng(1).permutation(60)[:41], np.r_[59, 2]):
        np.testing.assert_array_equal(read_values(path, locations), VECTORS[locations].T)
    is_measured = find_measured_locations([open_betas(path)])
    assert np.flatnonzero(~is_measured).tolist() == [18, 19, 20, 49]


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "external.gii"])
def test_a_truncated_file_is_an_error_that_names_it(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    truncate_file(path)
    with pytest.raises(InputError, match=re.escape(str(path))):
        read_values(path)


@given(
    st.tuples(*[st.integers(1, 5)] * 3, st.integers(2, 5)).flatmap(
        lambda shape: st.tuples(st.just(shape), st.tuples(*(st.integers(1, n) for n in shape)))
    ),
    st.booleans(),
    st.integers(1, 100),
)
def test_any_hdf5_chunk_layout_gives_the_saved_values(
    tmp_path_factory, shapes, is_matlab, tile_values
):
    (shape, chunks), step = shapes, -1 if is_matlab else 1
    betas = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    path = tmp_path_factory.getbasetemp() / ("chunks.mat" if is_matlab else "chunks.hdf5")
    save_hdf5(path, betas.T if is_matlab else betas, chunks=chunks[::step])
    expected = betas.reshape(-1, shape[-1]).T
    locations = np.random.default_rng(0).permutation(expected.shape[1])[::2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hdf5, "TILE_VALUES", tile_values)
        np.testing.assert_array_equal(read_values(path, locations), expected[:, locations])


def test_nifti_scaling_transforms_and_single_volumes(tmp_path):
    image = nibabel.Nifti1Image(np.nan_to_num(VOLUMES[..., 0]) + 3, None, dtype=np.int16)
    image.set_qform(AFFINE, "scanner")
    image.to_filename(path := tmp_path / "scaled.nii")
    expected = nibabel.load(path)
    assert expected.dataobj.slope != 1
    assert expected.dataobj.inter != 0
    np.testing.assert_array_equal(
        read_values(path), expected.get_fdata().reshape(1, 60).astype("f")
    )
    np.testing.assert_allclose(open_betas(path).grid.affine, AFFINE)


def test_cifti_scaling(tmp_path):
    values = np.nan_to_num(VECTORS.T) + 3
    image = cifti2.Cifti2Image(values, (SERIES, BRAIN_MODELS), dtype=np.int16)
    image.to_filename(path := tmp_path / "a.dtseries.nii")
    for actual in (read_values(path), load_image(path).get_fdata()):
        np.testing.assert_allclose(actual, values, atol=1e-4)


def test_gifti_in_ascii_with_the_hemisphere_in_its_arrays(tmp_path):
    meta = {"AnatomicalStructurePrimary": "CortexRight"}
    save_gifti(path := tmp_path / "a.func.gii", encoding="ASCII", meta=meta)
    assert open_betas(path).grid == SurfaceGrid(60, "rh")
    np.testing.assert_array_equal(read_values(path), nibabel.load(path).agg_data())


def test_a_big_endian_mat_file_with_doubles_stored_as_bytes(tmp_path):
    matrix = struct.pack(">IIII IIii II7sx", 6, 8, 6, 0, 5, 8, 2, 2, 1, 7, b"modelmd")
    matrix += struct.pack(">HH4B", 4, 2, 1, 2, 3, 4)  # The small element format
    header = b"MATLAB 5.0 MAT-file".ljust(124) + b"\x01\x00MI"
    (path := tmp_path / "a.mat").write_bytes(header + struct.pack(">II", 14, len(matrix)) + matrix)
    np.testing.assert_array_equal(read_values(path), loadmat(path)["modelmd"].T)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_a_pickled_array_that_spans_several_frames(tmp_path, protocol):
    betas = np.random.default_rng(0).normal(size=(3000, 1, 1, 20)).astype(np.float32)
    save_pickle(path := tmp_path / "a.npy", betas, protocol)
    np.testing.assert_array_equal(read_values(path), betas[:, 0, 0].T)


def test_a_pickle_cannot_execute_code(tmp_path):
    payload = DirectoryCreatingPickle(tmp_path / "executed")
    np.save(path := tmp_path / "a.npy", {"betasmd": VOLUMES, "R2": payload})
    with pytest.raises(InputError, match=r"a\.npy.*references \w+\.mkdir"):
        open_betas(path)
    assert not (tmp_path / "executed").exists()


def save_with_wrong_checksum(path):
    volumes = np.tile(VOLUMES, 20)
    content = gzip.compress(nibabel.Nifti1Image(volumes, AFFINE).to_bytes(), 0)
    path.write_bytes(content[:-20] + bytes(4) + content[-16:])


def save_external_link(path):
    save_hdf5(path.with_name("source.hdf5"))
    with h5py.File(path, "w") as file:
        file["betasmd"] = h5py.ExternalLink("source.hdf5", "betasmd")


def save_gifti_with_wrong_length(path):
    save_gifti(path)
    path.write_text(path.read_text().replace('Dim0="60"', 'Dim0="59"'))


def save_gifti_without_external_file(path):
    save_external_gifti(path)
    path.with_suffix(".dat").unlink()


ONOFF = {"onoffR2": VOLUMES[..., 0], "betasmd": VOLUMES[..., :1]}
LABELS = cifti2.LabelAxis(list("abcdefg"), {0: ("none", (0, 0, 0, 0))})
INVALID_FILES = {
    "onoff.npy": (lambda path: np.save(path, ONOFF), "is GLMsingle's TYPEA_ONOFF"),
    "onoff.mat": (partial(save_mat73, betas=VOLUMES[..., 0]), "TYPEA_ONOFF has one beta"),
    "DESIGNINFO.npy": (lambda path: np.save(path, {"tr": 1, "design": []}), "it has tr, design"),
    "complex.mat": (partial(save_mat, betas=VOLUMES * 1j), "not a real, full array"),
    "complex.hdf5": (partial(save_hdf5, betas=VOLUMES * 1j), "complex64"),
    "a.dlabel.nii": (
        partial(save_cifti, trial_axis=LABELS, axis=BRAIN_MODELS),
        "LABELS and BRAIN_MODELS",
    ),
    "five_axes.nii": (partial(save_nifti, shape=(5, 2, 3, 2, 7)), r"\(5, 2, 3, 2, 7\)"),
    "mesh.gii": (partial(save_gifti, arrays=[VECTORS[:, :3]], intent="pointset"), "POINTSET"),
    "uneven.gii": (partial(save_gifti, arrays=[VECTORS[:, 0], VECTORS[1:, 0]]), "60 and of 59"),
    "long.gii": (save_gifti_with_wrong_length, "more values than"),
    "external.gii": (save_gifti_without_external_file, r"external\.dat, which is missing"),
    "link.hdf5": (save_external_link, "links to other files"),
    "checksum.nii.gz": (save_with_wrong_checksum, "CRC"),
    "betas.csv": (lambda path: path.write_text("1,2"), "none of the suffixes"),
    "absent.nii": (lambda path: None, "is missing"),
    **{
        f"text{suffix}": (lambda path: path.write_text("version https" * 50), "Cannot read")
        for suffix in (".nii", ".nii.gz", ".mgz", ".gii", ".npy", ".mat", ".hdf5")
    },
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_a_file_without_valid_betas_is_an_error_that_names_the_cause(tmp_path, name):
    save_file, cause = INVALID_FILES[name]
    save_file(path := tmp_path / name)
    with pytest.raises(InputError, match=cause) as error_info:
        read_values(path)
    assert str(path) in str(error_info.value)


@pytest.mark.parametrize("stem", ["S1200.sulc_MSMAll.32k_fs_LR", "test_mask"])
def test_real_cifti_files_agree_with_a_parse_of_their_bytes(real_data, stem):
    content = (path := real_data / f"format_samples/cifti/{stem}.dscalar.nii").read_bytes()
    (data_type,), (offset,) = (
        struct.unpack_from("<h", content, 12),
        struct.unpack_from("<q", content, 168),
    )
    assert data_type == 16
    expected = np.frombuffer(content, "<f4", offset=offset)[None]
    models = list(ElementTree.fromstring(content[552:offset].rstrip(b"\0")).iter("BrainModel"))
    vertices = [int(index) for model in models for index in model.findtext("VertexIndices").split()]
    names = [model.get("BrainStructure") for model in models]
    counts = [int(model.get("IndexCount")) for model in models]

    np.testing.assert_array_equal(read_values(path), expected)
    np.testing.assert_array_equal(load_image(path).get_fdata(), expected)
    axis = open_betas(path).grid.axis
    assert axis.vertex.tolist() == vertices
    assert axis.name.tolist() == np.repeat(names, counts).tolist()


def load_with_nibabel(path):
    return nibabel.load(path).get_fdata()


def load_hdf5(path):
    with h5py.File(path) as file:
        return file["betasmd"][:]


VOLUME_GRID = VolumeGrid((5, 4, 3), AFFINE, 4)


@pytest.mark.parametrize(
    ("name", "grid", "load", "expected"),
    [
        ("a.nii.gz", VOLUME_GRID, load_with_nibabel, VOLUMES),
        ("a.dscalar.nii", CiftiGrid(BRAIN_MODELS), load_with_nibabel, VECTORS.T),
        ("a.ptseries.nii", CiftiGrid(PARCELS), load_with_nibabel, VECTORS.T),
        ("a.gii", SurfaceGrid(60, "lh"), lambda path: nibabel.load(path).agg_data(), VECTORS.T),
        ("a.npy", VOLUME_GRID, lambda path: np.load(path, None, True).item()["betasmd"], VOLUMES),
        ("a.hdf5", VectorGrid(60), load_hdf5, MASKED),
        ("7.mat", VOLUME_GRID, lambda path: loadmat(path)["modelmd"], VOLUMES),
        ("7.3.mat", VOLUME_GRID, lambda path: hdf5storage.loadmat(str(path))["modelmd"], VOLUMES),
    ],
)
def test_other_libraries_read_the_simulated_files(tmp_path, name, grid, load, expected):
    write_betas(path := tmp_path / name, VECTORS.T, grid, matlab_version=path.stem)
    np.testing.assert_array_equal(load(path), expected)
    np.testing.assert_array_equal(read_values(path), VECTORS.T)
    for attribute in ("hemisphere", "space_code") if path.suffix in (".gii", ".gz") else ():
        assert getattr(open_betas(path).grid, attribute, None) == getattr(grid, attribute, None)
