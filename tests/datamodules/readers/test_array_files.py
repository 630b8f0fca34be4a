"""Response arrays in MATLAB, HDF5, netCDF and NumPy files, compared with responses.npy."""

import shutil
import sys
import tracemalloc
from pathlib import Path

import h5py
import hdf5storage
import numpy as np
import pandas as pd
import pymatreader
import pytest
import scipy
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from datamodules import InputError, ResponseDataModule, SpikeDataModule
from datamodules.readers import READERS, ReadOptions, find_reader, layout
from datamodules.readers.array_files import blocks
from datamodules.readers.array_files.axes import ROLES, ResponseArray
from datamodules.readers.array_files.formats import open_array_file
from datamodules.simulators import SIMULATORS, Simulation
from tests.helpers import (
    read_scores,
    run_cli,
    run_fit_command,
    truncate_file,
    write_data,
    write_images,
)
from tests.spikes import BIN_START_MS, load_spikes, save_binned

IMAGE_COUNT, REPEAT_COUNT, UNIT_COUNT = 12, 3, 5
MATLAB_SAMPLES = Path(scipy.io.matlab.__file__).parent / "tests" / "data"


def save_hdf5(path, variables):
    with h5py.File(path, "w") as file:
        for name, values in variables.items():
            file.create_dataset(f"data/{name}", data=values, compression="gzip")


def save_netcdf(path, variables, engine):
    """Name the dimensions so that they reveal nothing."""
    arrays = {name: ([f"d{n}" for n in value.shape], value) for name, value in variables.items()}
    xr.Dataset(arrays).to_netcdf(path, engine=engine)


WRITERS = {
    "v5.mat": lambda path, variables: scipy.io.savemat(path, variables),
    "v7.mat": lambda path, data: scipy.io.savemat(path, {"data": data}, do_compression=True),
    "v73.mat": lambda path, data: hdf5storage.savemat(
        str(path), {"data": data}, store_python_metadata=False
    ),
    "lab.h5": save_hdf5,
    "v3.nc": lambda path, variables: save_netcdf(path, variables, "scipy"),
    "v4.nc": lambda path, variables: save_netcdf(path, variables, "h5netcdf"),
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Return the table layout's directory, each trial's image, and (36, 5, 40) counts."""
    root, rng = tmp_path_factory.mktemp("reference"), np.random.default_rng(0)
    names = rng.permutation(write_images(root / "images", IMAGE_COUNT)[0]).repeat(REPEAT_COUNT)
    counts = rng.poisson(1, (len(names), UNIT_COUNT, len(BIN_START_MS))).astype(np.float32)
    counts[[2, 8]] = np.nan
    save_binned(root, pd.DataFrame({"image": names}), counts)
    return root, names.astype(object), counts


@pytest.fixture
def root(tmp_path, reference):
    (tmp_path / "images").symlink_to(reference[0] / "images")
    return tmp_path


def write_trials(root, names, **columns):
    pd.DataFrame({"image": names, **columns}).to_csv(root / "trials.csv", index=False)


def load_voxels(root, **array):
    data = ResponseDataModule(root, folds=2, array=array)
    data.setup("fit")
    return data


def assert_same_responses(actual, expected):
    assert actual.names == expected.names
    for subject, other in zip(actual.recording.subjects, expected.recording.subjects, strict=True):
        for name in ("rows", "responses", "repeat_counts", "ncsnr"):
            np.testing.assert_array_equal(getattr(subject, name), getattr(other, name))
    np.testing.assert_array_equal(actual.ceiling_r, expected.ceiling_r)


def assert_means(data, names, values):
    expected = pd.DataFrame(values).groupby(names).mean().loc[data.names]
    np.testing.assert_allclose(data.recording.subjects[0].responses, expected, rtol=1e-6)


@pytest.mark.parametrize("name", WRITERS)
def test_file_with_names_and_times_needs_no_table_or_setting(root, reference, name):
    _, names, counts = reference
    variables = {"psth": counts.transpose(1, 2, 0), "stim": names, "t": (BIN_START_MS + 5) / 1000}
    WRITERS[name](
        root / name, variables | {"area": np.array(["V4", "IT", "IT", "V4", "É"], object)}
    )
    data = load_spikes(root)
    assert_same_responses(data, load_spikes(reference[0]))
    assert data.recording.targets["roi"].unique().tolist() == ["V4", "IT", "É"]
    assert "axes are unit, time, trial (inferred from the lengths)" in "".join(data.describe())


@pytest.mark.parametrize("name", [*WRITERS, "responses.npy"])
def test_padded_repeats_with_a_row_per_image(root, reference, name):
    _, names, counts = reference
    values = counts.reshape(IMAGE_COUNT, REPEAT_COUNT, UNIT_COUNT, -1).transpose(2, 0, 1, 3)
    WRITERS.get(name, lambda path, _: np.save(path, values))(root / name, {"counts": values})
    write_trials(root, names[::REPEAT_COUNT], session="a", onset_s=np.arange(IMAGE_COUNT))
    shutil.copy(reference[0] / "bins.csv", root)
    data = load_spikes(root, array={"axes": ["units", "images", "repeats", "time"]})
    assert_same_responses(data, load_spikes(reference[0]))


@given(data=st.data())
def test_blocks_of_any_order_and_chunks_give_the_array(tmp_path_factory, data):
    lengths = data.draw(st.tuples(*[st.integers(1, 6)] * 4))
    order = data.draw(st.permutations(range(4)))
    expected = np.arange(np.prod(lengths), dtype=">i2").reshape(lengths)
    chunks = data.draw(st.none() | st.tuples(*(st.integers(1, lengths[axis]) for axis in order)))
    path = tmp_path_factory.mktemp("blocks") / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("a", data=expected.transpose(order), chunks=chunks)
    with pytest.MonkeyPatch.context() as patch, open_array_file(path) as file:
        patch.setattr(blocks, "_BLOCK_VALUE_COUNT", data.draw(st.integers(16, 200)))
        patch.setattr(blocks, "MIN_CACHED_BYTES", data.draw(st.sampled_from([0, 10**6])))
        patch.setattr(blocks, "get_memory_limit", lambda: data.draw(st.sampled_from([0, 10**6])))
        array = ResponseArray(file.variables[0], tuple(ROLES[axis] for axis in order))
        actual = blocks.load_responses(file, array, True).read_raw
    expected = expected.reshape(-1, *lengths[2:])
    np.testing.assert_array_equal(actual(torch.arange(len(expected))), expected)


@pytest.mark.slow
def test_array_above_the_memory_limit_is_cached_by_blocks_and_by_its_axes(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(blocks, "_BLOCK_VALUE_COUNT", 2**15)
    monkeypatch.setattr(blocks, "get_memory_limit", lambda: 2**20)
    values = np.random.default_rng(0).random((1000, 1000), np.float32)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=values, chunks=(1000, 8))
    for roles, expected in {("unit", "trial"): values.T, ("trial", "unit"): values}.items():
        with open_array_file(tmp_path / "a.h5") as file:
            tracemalloc.start()
            stored = blocks.load_responses(file, ResponseArray(file.variables[0], roles), False)
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak_bytes < values.nbytes / 4
        np.testing.assert_array_equal(stored(torch.arange(1000)), expected)


@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": 0.01, "add_offset": -3.0, "_FillValue": -9},
        {"dtype": "i1", "_Unsigned": "true", "scale_factor": 0.05, "_FillValue": -1},
        {"dtype": "f4", "missing_value": -999.9, "_FillValue": None},
        {"_FillValue": 1e20},
    ],
)
def test_packed_values_equal_xarrays(tmp_path, engine, encoding):
    values = np.array([[0.5, np.nan, 9.25], [11.0, 0.0, 3.0]])
    array = xr.DataArray(values, name="a")
    array.encoding = encoding
    array.to_netcdf(tmp_path / "a.nc", engine=engine)
    with open_array_file(tmp_path / "a.nc") as file:
        actual = file.read_values(file.get_variable("a", "variable"))
    np.testing.assert_allclose(actual, values, atol=1e-6)
    np.testing.assert_allclose(actual, xr.load_dataarray(tmp_path / "a.nc", engine=engine), 1e-6)


def test_unwritten_netcdf_values_are_missing(tmp_path):
    array = xr.DataArray(np.array([1, -32767], np.int16), name="a")
    array.to_netcdf(tmp_path / "a.nc", engine="scipy")
    with open_array_file(tmp_path / "a.nc") as file:
        np.testing.assert_array_equal(file.read_values(file.variables[0]), [1, np.nan])


@pytest.mark.parametrize("name", ["hdf5", "3dmatrix", "sparse", "structnest", "stringarray"])
def test_files_that_matlab_wrote(name):
    variable_name, expected = {
        "hdf5": ("testdouble", np.arange(9)[None] * np.pi / 4),
        "3dmatrix": ("test3dmatrix", np.arange(1, 25).reshape((2, 3, 4), order="F")),
        "sparse": ("testsparse", [[1, 2, 3, 4, 5], [2, 0, 0, 0, 0], [3, 0, 0, 0, 0]]),
        "structnest": ("teststructnest.two.three", ["number 3"]),
        "stringarray": ("teststringarray", ["one  ", "two  ", "three"]),
    }[name]
    with open_array_file(MATLAB_SAMPLES / f"test{name}_7.4_GLNX86.mat") as file:
        actual = file.read_values(file.get_variable(variable_name, "variable"))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", ["v7.mat", "v73.mat"])
def test_square_matlab_array_has_matlabs_axis_order(root, reference, name):
    names, values = reference[1], np.random.default_rng(0).random((36, 36))
    WRITERS[name](root / name, {"betas": values})
    write_trials(root, names)
    with pytest.raises(InputError, match=r"ambiguous.*'\[trial, unit\]' or '\[unit, trial\]'"):
        load_voxels(root)
    assert_means(load_voxels(root, axes=["voxel", "trial"]), names, values.T)
    # MATLAB drops a last axis of length 1.
    assert_means(load_voxels(root, axes=["image", "voxel", "repeat"]), names, values)


def test_sparse_v73_matrix_equals_pymatreaders(tmp_path):
    matrix = scipy.sparse.csc_array([[0, 2.0, 0], [3, 0, 0], [4, 5, 0], [0, 0, 0]])
    WRITERS["v73.mat"](tmp_path / "a.mat", {"x": 1.0})
    with h5py.File(tmp_path / "a.mat", "a") as file:
        group = file.create_group("raster")
        group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(4))
        group.update(data=matrix.data, ir=np.uint64(matrix.indices), jc=np.uint64(matrix.indptr))
    with open_array_file(tmp_path / "a.mat") as file:
        actual = file.read_values(file.get_variable("raster", "variable"))
    expected = pymatreader.read_mat(tmp_path / "a.mat")["raster"].toarray()
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_flags_give_the_table_layouts_scores_and_reach_test(tmp_path):
    trials, values = write_data(root := tmp_path / "data", n_images=30)
    write_trials(root, trials["image"], split=np.where(trials["image"] < "img2", "test", "train"))
    scores = []
    for name, flags in [
        ("npy", []),
        ("mat", ["--data.array.variable", "data.betas", "--data.array.axes", "[voxel,trial]"]),
    ]:
        run_dir = run_fit_command(root, tmp_path / name, *flags)
        run_cli("test", "--ckpt_path", run_dir, "--data.root", root, "--run_dir", run_dir / "test")
        scores.append(pd.concat([read_scores(run_dir), read_scores(run_dir / "test")]))
        if not flags:
            WRITERS["v73.mat"](root / "lab.mat", {"betas": values.T, "raw": values})
            np.save(root / "responses.npy", values[::-1])
    pd.testing.assert_frame_equal(*scores)


def test_dimension_names_resolve_equal_lengths(root, reference):
    names, values = reference[1][::REPEAT_COUNT], np.random.default_rng(0).random((12, 12, 12))
    array = xr.DataArray(values, {"image": names}, ("trial", "voxel", "image"))
    array.to_netcdf(root / "a.nc", engine="h5netcdf")
    assert_means(load_voxels(root), names, values.mean(0).T)
    with pytest.raises(InputError, match="contradicts"):
        load_voxels(root, axes=["repeat", "image", "voxel"])


def test_ambiguous_files_variables_and_axes_are_errors(root, reference):
    _, names, counts = reference
    write_trials(root, names)
    save_hdf5(root / "a.h5", {"psth": counts, "eye": counts[:, :2, 0], "grid": np.ones((2, 9))})
    with pytest.raises(InputError, match=r"2 of its.*'data/psth' \(36 x 5 x 40\), 'data/eye'"):
        load_spikes(root)
    pd.DataFrame({"target": list("abcde")}).to_csv(root / "targets.csv")
    for array, message in [
        ({}, r"ambiguous.*'\[trial, unit, repeat\]' or '\[trial, unit, time\]'"),
        ({"variable": "psth"}, "'psth', which does not exist"),
        ({"variable": "data/grid"}, r"expected lengths \(36 for trial, 5 for unit\)"),
        ({"axes": ["trial", "unit"]}, "Name each of its axes"),
        ({"axes": ["trial", "unit", "depth"]}, "must list 'trial'"),
        ({"axes": ["unit", "trial", "time"]}, r"length 5, but .*trials\.csv has 36"),
        ({"axes": ["trial", "unit", "time"]}, "times of the 40 bins are unknown"),
        ({"bin_ms": 10}, "Set both"),
        ({"file": "b.h5"}, "no such file"),
    ]:
        with pytest.raises(InputError, match=message):
            load_spikes(root, array=array)
    with pytest.raises(InputError, match="config from spikes/"):
        load_voxels(root, axes=["trial", "unit", "time"])
    shutil.copy(root / "a.h5", root / "b.h5")
    with pytest.raises(InputError, match=r"a\.h5, b\.h5\. Set `data\.array\.file`"):
        load_spikes(root)
    data = load_spikes(root, array={"file": "b.h5", "start_ms": -150, "bin_ms": 10})
    assert_same_responses(data, load_spikes(reference[0]))
    assert "Variables that are not used: data/eye, data/grid" in data.describe()


@pytest.mark.parametrize(
    ("variables", "settings"),
    [
        ({"binEdges": np.arange(-150, 251, 10)}, {}),
        ({"bin_start_ms": BIN_START_MS}, {}),
        ({"t_start": BIN_START_MS / 1000, "t_stop": np.float32(BIN_START_MS + 10) / 1000}, {}),
        ({"bins": np.stack([BIN_START_MS, BIN_START_MS + 10])}, {}),
        ({"x": BIN_START_MS + 10}, {"time": "x", "time_alignment": "end"}),
    ],
)
def test_forms_of_the_time_axis(root, reference, variables, settings):
    scipy.io.savemat(root / "a.mat", {"psth": reference[2], "names": reference[1], **variables})
    assert_same_responses(load_spikes(root, array=settings), load_spikes(reference[0]))
    if settings:
        with pytest.raises(InputError, match="time_alignment"):
            load_spikes(root, array={"time": "x"})


@pytest.mark.parametrize(("name", "base"), [("v73.mat", 1), ("lab.h5", 0)])
def test_list_of_images_is_never_paired_by_order_if_an_index_exists(root, reference, name, base):
    names, rng = reference[1][::REPEAT_COUNT], np.random.default_rng(0)
    order, values = rng.permutation(IMAGE_COUNT), rng.random((IMAGE_COUNT, 4))
    paths = np.array([f"C:\\stimuli\\{name}" for name in names], object)
    WRITERS[name](root / name, {"betas": values, "files": paths, "order": order + float(base)})
    with pytest.raises(InputError, match=r"set `data\.array\.image_index` to 'data.order'"):
        load_voxels(root)
    assert_means(load_voxels(root, image_index="data.order"), names[order], values)
    assert_means(load_voxels(root, images="data.files"), names, values)


def test_tables_in_another_order_than_the_file_are_errors(root, reference):
    names, values = reference[1], reference[2][..., 0]
    unit_names = np.array(list("abcde"), object)
    save_hdf5(root / "a.h5", {"rates": values, "stim": names, "unit_id": unit_names})
    write_trials(root, np.roll(names, -1))
    with pytest.raises(InputError, match=r"line 4: the image differs from that in 'data/stim'"):
        load_voxels(root)
    assert_means(load_voxels(root, images=""), np.roll(names, -1), values)
    write_trials(root, [*names[:-1], names[0]])
    with pytest.raises(InputError, match="line 37: the image differs"):
        load_voxels(root)
    write_trials(root, names)
    pd.DataFrame({"target": list("abdce")}).to_csv(root / "targets.csv")
    with pytest.raises(InputError, match="line 4: the target differs"):
        load_voxels(root)


def test_subjects_of_a_trial_table_keep_their_own_rows(root, reference):
    names, values = reference[1], np.random.default_rng(0).random((36, 4))
    is_first = np.arange(36) % 3 == 0
    write_trials(root, names, monkey=np.where(is_first, "A", "B"))
    pd.DataFrame({"target": list("wxyz"), "subject": list("AABB")}).to_csv(root / "targets.csv")
    save_hdf5(root / "a.h5", {"rates": values.T})
    assert_means(load_voxels(root), names[is_first], values[is_first, :2])


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_invalid_values_and_truncated_files_name_the_file(root, reference, name):
    write_trials(root, reference[1])
    values = np.random.default_rng(0).random((4, 36))
    for code, message in {np.inf: "infinite", -999: "row 7: in the target '2', -999"}.items():
        values[2, 7] = code
        (root / name).unlink(missing_ok=True)
        WRITERS[name](root / name, {"betas": values})
        with pytest.raises(InputError, match=f"{name}, '.*betas'.*{message}"):
            load_voxels(root)
    truncate_file(root / name)
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        load_voxels(root)


def test_cell_array_prevents_inferring_another_variable(root, reference):
    write_trials(root, reference[1])
    cells = np.array([np.ones((36, 2)), np.ones((36, 3)), None], object)[:2]
    scipy.io.savemat(root / "a.mat", {"spikes": cells, "eye": np.ones((36, 2))})
    with pytest.raises(InputError, match=r"may be in 'spikes' \(1 x 2, cell array\)"):
        load_voxels(root)


def test_large_column_major_npy_is_cached(root, reference, monkeypatch, empty_cache):
    for module in (blocks, layout):
        monkeypatch.setattr(module, "MIN_CACHED_BYTES", 0)
    save_binned(root, pd.DataFrame({"image": reference[1]}), np.asfortranarray(reference[2]))
    assert_same_responses(load_spikes(root), load_spikes(reference[0]))
    assert len(list(empty_cache.glob("betas/*.npy"))) == 1


def test_units_are_filtered_by_any_vector_unless_the_table_has_that_column(root, reference):
    names, values = reference[1], np.random.default_rng(0).random((36, 4))
    vectors = {"isiViol": np.array([0, 1, 1, 0.0]), "depth": np.zeros(4), "names": names}
    scipy.io.savemat(root / "a.mat", {"rates": values, **vectors})
    assert_means(load_spikes(root, units="isiViol < 0.5"), names, values[:, [0, 3]])
    targets = {"target": list("wxyz"), "subject": list("AABB"), "depth": [0, 9, 9, 9]}
    pd.DataFrame(targets).to_csv(root / "targets.csv")
    assert_means(load_spikes(root, units="isiViol < 0.5 and depth > 1"), names, values[:, [3]])


def test_labels_that_a_table_replaces_are_named_as_unused(root, reference):
    names, values = reference[1], np.random.default_rng(0).random((36, 4))
    np.savez(root / "a.npz", rates=values, names=names.astype(str), split=["train"] * 36)
    assert_means(load_voxels(root, file="a.npz"), names, values)
    write_trials(root, names)
    assert "Variables that are not used: split" in load_voxels(root).describe()


def test_vectors_without_labels_describe_the_labeled_axes(root, reference):
    names, values = reference[1], np.random.default_rng(0).random((36, 2))
    is_train = names > "img3"
    splits, areas = np.where(is_train, "train", "test").astype("S"), np.array([b"V4", b"IT"])
    save_hdf5(root / "a.h5", {"rates": values, "names": names, "split": splits, "area": areas})
    with h5py.File(root / "a.h5", "a") as file:
        file["data/rates"].dims[0].label, file["data/rates"].dims[1].label = "trial", "unit"
    data = load_voxels(root)
    assert set(data.names) == set(names[is_train])
    assert data.recording.targets["roi"].tolist() == ["V4", "IT"]


def test_labels_that_may_follow_either_the_trials_or_the_images_are_rejected(root, reference):
    variables = {"rates": np.eye(12, 4), "files": reference[1][::3], "order": np.arange(12, 0, -1)}
    scipy.io.savemat(root / "a.mat", variables | {"category": np.arange(12) // 6})
    with pytest.raises(InputError, match="'category' could be in the order of the trials or of"):
        load_spikes(root, array={"image_index": "order"})


@pytest.mark.parametrize("unit", ["uV", "Hz", "spikes/s", "spikes"])
def test_integers_are_counts_only_if_the_files_unit_allows_it(root, reference, unit):
    _, names, counts = reference
    save_hdf5(root / "a.h5", {"psth": counts, "stim": names, "t": BIN_START_MS + 5})
    with h5py.File(root / "a.h5", "a") as file:
        file["data/psth"].attrs["units"] = unit
    if unit == "spikes":
        assert_same_responses(load_spikes(root), load_spikes(reference[0]))
    else:
        with pytest.raises(InputError, match=f"its unit is '{unit}'. Set `data.signal`"):
            load_spikes(root)


def test_v73_file_beside_a_workbook_of_trials_needs_no_extra(root, reference, monkeypatch):
    monkeypatch.setitem(sys.modules, "pymatreader", None)
    names, values = reference[1], np.random.default_rng(0).random((36, 4))
    WRITERS["v73.mat"](root / "a.mat", {"rates": values})
    pd.DataFrame({"image": names}).to_excel(root / "trials.xlsx")
    assert_means(load_spikes(root), names, values)


class LabReader(layout.TableReader):
    def recognize_format(self):
        return (self.root / "lab.h5").is_file()


def test_a_reader_that_a_user_registers_takes_precedence(root, monkeypatch):
    (root / "lab.h5").touch()
    monkeypatch.setitem(READERS, "lab", f"{__name__}:LabReader")
    assert isinstance(find_reader(root, ReadOptions()), LabReader)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mat", "hdf5", "netcdf", "brainscore"])
def test_simulated_formats_equal_the_table_layout(tmp_path, name):
    simulation = Simulation(images=20, targets=8)
    for data_format in ("table", name):
        SIMULATORS[f"spikes-{data_format}"](tmp_path / data_format, simulation)
    actual, expected = load_spikes(tmp_path / name), load_spikes(tmp_path / "table")
    assert_same_responses(actual, expected)
    pd.testing.assert_frame_equal(actual.recording.targets, expected.recording.targets)
    assert actual.categories == expected.categories
    assert actual.simulated


@pytest.mark.parametrize("dataset", ["v4_210325", "mtl100"])
def test_real_recordings_in_each_format(real_data, tmp_path, dataset):
    source = real_data / dataset
    expected, values = SpikeDataModule(source), np.load(source / "responses.npy").T
    expected.setup("fit")
    for name, write_file in WRITERS.items():
        (root := tmp_path / name).mkdir()
        for path in (source / "images", *source.glob("*.csv")):
            (root / path.name).symlink_to(path)
        write_file(root / name, {"counts": values.astype(np.float32)})
        assert_same_responses(load_spikes(root), expected)
    trials = pd.read_csv(source / "trials.csv", dtype=str)
    coordinates = {name: ("presentation", column) for name, column in trials.items()}
    ids, file_names = pd.factorize(coordinates.pop("image")[1])
    coordinates["stimulus_id"] = "presentation", ids
    if values.ndim == 3:
        starts, ends = pd.read_csv(source / "bins.csv").to_numpy().T
        coordinates |= {"time_bin_start": ("time_bin", starts), "time_bin_end": ("time_bin", ends)}
    dimensions = ("time_bin", "neuroid", "presentation")[-values.ndim :]
    assembly = xr.DataArray(values.astype(np.float32), coordinates, dimensions)
    (root := tmp_path / "assembly").mkdir()
    assembly.to_netcdf(root / "assy.nc", engine="h5netcdf")
    pd.DataFrame({"filename": file_names}).to_csv(root / "stimuli.csv", index_label="stimulus_id")
    (root / "stimuli").symlink_to(source / "images")
    assert_same_responses(load_spikes(root), expected)
