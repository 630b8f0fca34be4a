"""The reader registry: a new format is one file and one registry line."""

from dataclasses import replace

import numpy as np
import pytest

from datamodules import InputError, ResponseDataModule, SpikeDataModule
from datamodules.readers import READERS, ReadOptions, find_reader, read_dataset
from datamodules.simulators.tuning import mark_simulated
from tests.datamodules.readers.example_reader import NpzReader
from tests.helpers import write_data, write_images


@pytest.fixture
def responses(tmp_path, monkeypatch):
    """Register the example reader, and write its format into `tmp_path` in reverse name order."""
    monkeypatch.setitem(READERS, "npz", "tests.datamodules.readers.example_reader:NpzReader")
    names, _ = write_images(tmp_path / "images", 20)
    values = np.random.default_rng(0).poisson(20, (20, 3)).astype(np.float32)
    np.savez(tmp_path / "recording.npz", images=sorted(names)[::-1], responses=values[::-1])
    return values


@pytest.mark.parametrize("datamodule_class", [ResponseDataModule, SpikeDataModule])
def test_registered_reader_serves_voxels_and_spikes(tmp_path, responses, datamodule_class):
    data = datamodule_class(tmp_path)
    data.setup("fit")
    (subject,) = data.recording.subjects
    assert subject.targets["target"].tolist() == ["v0", "v1", "v2"]
    np.testing.assert_array_equal(subject.responses, responses)


@pytest.mark.usefixtures("responses")
def test_read_dataset_selects_subjects_and_detects_simulated_data(tmp_path, monkeypatch):
    trials = read_dataset(tmp_path, ReadOptions())
    assert not trials.simulated
    subjects = [replace(trials.subjects[0], name=name) for name in "abc"]
    monkeypatch.setattr(NpzReader, "read_trials", lambda *_: replace(trials, subjects=subjects))
    mark_simulated(tmp_path)
    actual = read_dataset(tmp_path, ReadOptions(select_subjects=lambda names: names[1:]))
    assert [subject.name for subject in actual.subjects] == ["b", "c"]
    assert actual.simulated


@pytest.mark.usefixtures("responses")
def test_first_matching_reader_wins_and_later_ones_are_not_imported(tmp_path, monkeypatch):
    write_data(tmp_path)
    monkeypatch.setitem(READERS, "broken", "no_such_module:Reader")
    assert type(find_reader(tmp_path, ReadOptions())).__name__ == "TableReader"


@pytest.mark.usefixtures("responses")
def test_unknown_format_error_lists_the_formats_of_the_task(tmp_path):
    (tmp_path / "recording.npz").rename(tmp_path / "other.npz")
    with pytest.raises(InputError, match=r"NSD.*recording\.npz\. It holds images, other\.npz"):
        find_reader(tmp_path, ReadOptions())
    with pytest.raises(InputError, match=r"recording\.npz") as error_info:
        find_reader(tmp_path, ReadOptions(task="spikes"))
    assert "NSD" not in str(error_info.value)
