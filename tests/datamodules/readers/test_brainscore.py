"""Brain-Score assemblies that BrainIO wrote; see fixtures/brainscore/generate.py for the values."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml

from datamodules import InputError, ResponseDataModule
from datamodules.spikes import Windows
from tests.helpers import REPOSITORY
from tests.spikes import load_spikes

FIXTURES = REPOSITORY / "tests" / "fixtures" / "brainscore"
TABLE_NAME, ARCHIVE_NAME = "stimulus_lab_Gray.csv", "stimulus_lab_Gray.zip"
# (12 images, 4 neuroids) means of two repetitions, of which one is NaN at [5, 2]
MEANS = 100.0 * np.arange(12)[:, None] + 5 + np.arange(4)
MEANS[5, 2] -= 5


def copy_fixtures(root, assembly):
    for name in (f"assy_{assembly}.nc", TABLE_NAME, ARCHIVE_NAME):
        shutil.copy(FIXTURES / name, root)
    return root


def test_single_bin_is_joined_by_id(tmp_path):
    data = load_spikes(copy_fixtures(tmp_path, "single"), group_by="object_name", folds=3)
    (subject,) = data.recording.subjects
    np.testing.assert_array_equal(subject.responses, MEANS)
    assert [image.decode(8)[0, 0, 0] for image in data.stimuli] == list(range(0, 240, 20))
    assert (subject.name, list(subject.targets["target"])) == ("M", list("dcba"))
    assert list(subject.targets["roi"]) == ["IT", "V4", "IT", "V4"]
    assert data.categories == ["even", "odd"] * 6
    assert data.split.fold[::2].equal(data.split.fold[1::2])
    assert not data.recording.time_axis
    assert re.search("70 to 170 ms.*no time axis.*spontaneous", "".join(data.describe()))
    assert load_spikes(tmp_path, columns={"category": "object_name"}).categories[2] == "object1"
    with pytest.raises(InputError, match="'kind', which is missing"):
        load_spikes(tmp_path, columns={"category": "kind"})


@pytest.mark.parametrize(
    "condition", ["region == 'V4' and animal == 'M'", "neuroid_id in ['a', 'c']"]
)
def test_units_are_filtered_by_the_coordinates_own_names(tmp_path, condition):
    data = load_spikes(copy_fixtures(tmp_path, "single"), units=condition)
    np.testing.assert_array_equal(data.recording.subjects[0].responses, MEANS[:, 1::2])


def test_overlapping_bins_count_once_and_the_error_gives_valid_windows(tmp_path):
    root = copy_fixtures(tmp_path, "overlapping")
    with pytest.raises(InputError, match="cannot form the window from 0 to 50") as error_info:
        load_spikes(root, signal="rate")
    windows = yaml.safe_load(re.search(r"\{.*\}", str(error_info.value))[0])
    with pytest.raises(InputError, match=r"data\.signal"):
        load_spikes(root, windows=windows)
    for settings, bin_indices in [
        (windows, [2, 3, 4, 5, 3.5]),
        (Windows(100, 170, 270, 100, 70, 270), [0, 1, 6]),
    ]:
        data = load_spikes(root, windows=settings, signal="rate")
        expected = (MEANS[..., None] + np.divide(bin_indices, 8)).reshape(12, -1)
        np.testing.assert_allclose(data.recording.subjects[0].responses, expected, rtol=1e-6)


def test_averaged_fmri_assembly_in_brainios_cache_has_a_subject_per_label(tmp_path):
    for name in ("assy_averaged_fmri.nc", "assy_single.nc", TABLE_NAME):
        (directory := tmp_path / name.partition(".")[0]).mkdir()
        shutil.copy(FIXTURES / name, directory)
    shutil.unpack_archive(FIXTURES / ARCHIVE_NAME, directory)
    (directory / "stimulus_lab_Gray-private.csv").write_text("stimulus_id,filename\n0,a.png\n")
    with pytest.raises(InputError, match=r"data\.array\.file"):
        ResponseDataModule(tmp_path).setup("fit")
    data = ResponseDataModule(tmp_path, array={"file": "assy_averaged_fmri/assy_averaged_fmri.nc"})
    data.setup("fit")
    for subject, columns in zip(data.recording.subjects, ([0, 1], [2, 3]), strict=True):
        np.testing.assert_array_equal(subject.responses, 100 * np.arange(12)[:, None] + columns)
    assert data.recording.targets["subject"].tolist() == ["01", "01", "02", "02"]
    assert data.stimuli[0].path.is_relative_to(directory)


def test_blanks_and_invalid_stimulus_sets(tmp_path):
    path = copy_fixtures(tmp_path, "single") / TABLE_NAME
    table = pd.read_csv(path).sort_values("filename", ignore_index=True)
    blank_id = str(table["stimulus_id"][0])
    for rows, settings in [
        (table[1:], {"columns": {"blanks": [blank_id]}}),
        (table.assign(filename=table["filename"].mask(table.index == 0)), {}),
    ]:
        rows.to_csv(path)
        data = load_spikes(tmp_path, **settings)
        np.testing.assert_array_equal(data.recording.subjects[0].responses, MEANS[1:])
        assert data.summarize_exclusions()["trials"] == {"blank": 2}
    for rows, message in [
        (table[1:], f"no row for the ids {blank_id} of"),
        (pd.concat([table, table[:1].assign(filename="a.png")]), "line 14: the id '3' is listed"),
        (table.drop(columns="filename"), "'filename'"),
        (table.replace("gray/01.png", "a.png"), r"no image called a\.png"),
    ]:
        rows.to_csv(path)
        with pytest.raises(InputError, match=message):
            load_spikes(tmp_path)
    (tmp_path / ARCHIVE_NAME).unlink()
    with pytest.raises(InputError, match="Add the images"):
        load_spikes(tmp_path)
    path.unlink()
    with pytest.raises(InputError, match=r"needs the stimulus set 'lab\.Gray'"):
        load_spikes(tmp_path)
