"""Betas pair with their events by entities. Each beta here is its image's number."""

import shutil

import h5py
import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import InputError, ResponseDataModule
from datamodules.io.table_files import collect_table_notes
from datamodules.readers import ReadOptions, read_dataset
from datamodules.readers.betas.settings import BetasSettings
from tests.helpers import write_images

IMAGE_COUNT = 24


@pytest.fixture
def root(tmp_path):
    write_images(tmp_path / "stimuli", IMAGE_COUNT)
    return tmp_path


def write_events(path, numbers, **columns):
    """Write a row per image number; 0 is a blank."""
    names = [f"img{number}.png" if number else "n/a" for number in numbers]
    events = {"onset": 4.0 * np.arange(len(names)), "duration": 1, "stim_file": names} | columns
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(events).to_csv(path, sep="\t", index=False)


def write_betas(path, numbers):
    values = np.ones((2, 3, 2, 1), np.float32) * np.float32(numbers)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".hdf5":
        with h5py.File(path, "w") as file:
            file["betasmd"] = values
    else:
        nibabel.Nifti1Image(values, np.eye(4)).to_filename(path)


def write_run(root, stem, numbers):
    write_events(root / f"{stem}_events.tsv", numbers)
    write_betas(root / f"{stem}_betas.nii", numbers)


def read_aligned_trials(root, **patterns):
    """Read the study, and assert that every beta belongs to its image."""
    trials = read_dataset(root, ReadOptions(betas=BetasSettings(**patterns)))
    numbers = torch.tensor([int(stimulus.name[3:-4]) for stimulus in trials.stimuli])
    for subject in trials.subjects:
        betas = subject.read_responses(torch.arange(len(subject.image_indices)))
        assert betas[:, 0].tolist() == numbers[subject.image_indices].tolist()
    return trials


def read_error(root, **patterns):
    with pytest.raises(InputError) as error:
        read_dataset(root, ReadOptions(betas=BetasSettings(**patterns)))
    return str(error.value)


def test_files_pair_by_entities_when_their_sort_orders_differ(root):
    for run, numbers in {1: [1, 2, 3], 2: [6, 5, 4], 10: [7, 9, 8]}.items():
        write_events(
            root / f"sub-a/ses-1/func/sub-a_ses-1_task-x_run-{run:02d}_events.tsv", numbers
        )
        write_betas(root / f"derivatives/sub-a/ses-01/sub-a_run-{run}_betas.nii", numbers)
    write_run(root, "sub-b_ses-2_task-x", [3, 2, 1])
    (root / "._sub-b_ses-2_task-x_betas.nii").write_bytes(b"macOS metadata")
    first, second = read_aligned_trials(root, betas="*_betas.nii").subjects
    assert (first.name, second.name) == ("sub-a", "sub-b")
    assert first.labels["run"].tolist() == ["1"] * 3 + ["2"] * 3 + ["10"] * 3
    assert second.labels["session"].tolist() == ["2"] * 3


@settings(max_examples=10)
@given(st.lists(st.integers(1, 120), min_size=2, max_size=4, unique=True), st.booleans())
def test_a_session_file_takes_its_runs_in_numeric_order(tmp_path_factory, runs, has_blank_betas):
    root = tmp_path_factory.mktemp("study")
    write_images(root / "stimuli", 8)
    numbers = {run: [2 * index + 1, 0, 2 * index + 2] for index, run in enumerate(runs)}
    for run in runs:
        write_events(root / f"sub-1_ses-1_task-x_run-{run}_events.tsv", numbers[run])
    betas = [number or -5 for run in sorted(runs) for number in numbers[run]]
    write_betas(root / "sub-1_ses-1_betas.nii", [b for b in betas if b > 0 or has_blank_betas])
    assert len(read_aligned_trials(root).subjects[0].image_indices) == 2 * len(runs)


def test_names_outside_bids_pair_by_their_numbers(root):
    for session, numbers in {2: [1, 2], 10: [4, 3]}.items():
        write_events(root / f"subj01/Session_{session}_events.tsv", numbers)
        write_betas(root / f"subj01/betas_session{session:02d}.nii.gz", numbers)
    (subject,) = read_aligned_trials(root).subjects
    assert subject.labels["session"].tolist() == ["2", "2", "10", "10"]


def test_columns_replace_the_entities_of_one_events_file(root):
    columns = {"participant": ["sub-02"] * 2 + ["sub-01"] * 4, "run": [1, 1, 2, 2, 1, 1]}
    write_events(root / "events.tsv", [1, 2, 3, 4, 5, 6], **columns)
    for stem, numbers in {"02_run-1": [1, 2], "01_run-02": [3, 4], "01_run-01": [5, 6]}.items():
        write_betas(root / f"sub-{stem}_betas.nii", numbers)
    assert [len(item.image_indices) for item in read_aligned_trials(root).subjects] == [4, 2]


def test_events_are_inherited_unless_a_more_specific_file_exists(root):
    write_events(root / "task-x_events.tsv", [1, 2])
    write_betas(root / "sub-1_task-x_run-1_betas.nii", [1, 2])
    write_betas(root / "sub-1_task-x_run-2_betas.nii", [1, 2])
    write_run(root, "sub-1_task-x_run-3", [2, 1])
    assert len(read_aligned_trials(root).subjects[0].image_indices) == 6


def test_events_without_betas_are_named(root):
    write_run(root, "sub-1_run-1", [1, 2])
    write_events(root / "sub-1_run-2_events.tsv", [3, 4])
    assert "Events without betas: sub-1_run-2_events.tsv" in read_aligned_trials(root).notes


def test_unselected_subjects_are_not_opened(root):
    write_run(root, "sub-01", range(1, 21))
    write_events(root / "sub-02_events.tsv", [1, 2])
    (root / "sub-02_betas.nii").write_bytes(b"truncated")
    data = ResponseDataModule(root, subjects=["01"])
    data.setup("fit")
    assert [subject.name for subject in data.recording.subjects] == ["sub-01"]
    assert "without betas" not in str(data.describe())


def test_derivatives_find_the_stimuli_of_their_data_set(root):
    (root / "dataset_description.json").write_text("{}")
    write_events(root / "sub-1/sub-1_events.tsv", [1, 2], stim_file=["stimuli/img1.png", "img2"])
    write_betas(root / "derivatives/glm/sub-1_betas.nii", [1, 2])
    read_aligned_trials(root / "derivatives/glm", events="../../sub-*/*_events.tsv")


@pytest.mark.parametrize("stem", ["sub-1", "sub-1_run-1"])
def test_rows_out_of_chronological_order(root, stem):
    write_events(root / f"{stem}_events.tsv", [1, 2, 3, 4], onset=[4, 12, 0, 8])
    write_betas(root / f"{stem}_betas.hdf5", [3, 1, 4, 2])
    read_aligned_trials(root, betas="*.hdf5")
    write_betas(root / f"{stem}_betas.nii", [3, 1, 4, 2])
    assert "line 4: the onset precedes" in read_error(root, betas="*.nii")


@pytest.mark.parametrize("suffix", [".nii", ".hdf5"])
def test_concatenated_runs_keep_their_order(root, suffix):
    write_events(root / "events.tsv", [1, 2, 3, 4], onset=[0.01, 4.02, 0.3, 4.2])
    write_betas(root / f"betas{suffix}", [1, 2, 3, 4])
    read_aligned_trials(root, betas="betas.*")


def test_blanks_that_have_betas_are_ordered_with_the_images(root):
    write_events(root / "run-1_events.tsv", [1, 2, 3, 0], onset=[0, 8, 12, 4])
    write_betas(root / "run-1_betas.hdf5", [1, -5, 2, 3])
    with collect_table_notes() as notes:
        read_aligned_trials(root, betas="*.hdf5")
    assert notes == ["Sorted the rows of run-1_events.tsv by onset, as GLMsingle's betas are"]
    write_betas(root / "run-1_betas.nii", [1, -5, 2, 3])
    assert "line 5: the onset precedes" in read_error(root)
    write_betas(root / "run-1_betas.nii", [1, 2, 3])
    read_aligned_trials(root)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"run": [1, 2, 1, 2, 1, 2], "onset": [0, 0, 4, 4, 8, 8]}, "line 4: an earlier run"),
        ({"run": [1, 1, 2, 2, 1, 1], "onset": [0, 4, 0, 4, 0, 4]}, "line 6: an earlier run"),
        ({"onset": [8, 4, 0, 8, 4, 0]}, "line 3: the onset precedes"),
    ],
)
def test_the_runs_of_one_table_must_follow_each_other(root, columns, expected):
    write_events(root / "events.tsv", range(1, 7), **columns)
    write_betas(root / "betas.hdf5", range(1, 7))
    assert expected in read_error(root, betas="betas.hdf5")


def test_rows_without_betas_are_counted(root):
    write_events(root / "events.tsv", [1, 2, 3, 0, 4, 5], run=[1, 1, 2, 2, 2, 3])
    write_betas(root / "run-1_betas.nii", [1, 2])
    with collect_table_notes() as notes:
        read_aligned_trials(root)
    assert notes == ["3 rows of events have no betas, from events.tsv, line 4"]


def test_targets_outside_a_field_of_view_are_counted(root):
    for run in (1, 2, 3):
        write_run(root, f"run-{run}", range(1, 7))
    values = nibabel.load(root / "run-2_betas.nii").get_fdata().copy()
    values[1, :, 1], values[1, 0, 0], values[0, 1, 0, 0] = 0, np.nan, np.nan
    nibabel.Nifti1Image(values, np.eye(4)).to_filename(root / "run-2_betas.nii")
    note = read_aligned_trials(root).notes[-1]
    assert note.startswith("4 of 12 targets")
    assert note.endswith(f": {root / 'run-2_betas.nii'}.")


def test_gifti_metadata_alone_tells_the_hemispheres_apart(root):
    def write_gifti(name, structure, offset):
        arrays = [nibabel.gifti.GiftiDataArray(np.float32([n + offset] * 3)) for n in (2, 1)]
        metadata = nibabel.gifti.GiftiMetaData(AnatomicalStructurePrimary=structure)
        nibabel.GiftiImage(meta=metadata, darrays=arrays).to_filename(root / name)

    write_events(root / "events.tsv", [2, 1])
    write_gifti("a_betas.func.gii", "CortexRight", 10)
    write_gifti("b_betas.func.gii", "CortexLeft", 0)
    (subject,) = read_aligned_trials(root).subjects
    assert subject.targets["hemisphere"].tolist() == ["lh"] * 3 + ["rh"] * 3
    assert subject.read_responses(torch.tensor([0])).tolist() == [[2] * 3 + [12] * 3]
    write_gifti("a_betas.func.gii", "CortexLeft", 10)
    assert "not its left and right surface" in read_error(root)


def test_the_default_betas_exclude_sidecars(root):
    write_events(root / "events.tsv", [2, 1])
    write_betas(root / "TYPED_FITHRF_GLMDENOISE_RR.hdf5", [2, 1])
    (root / "TYPED_FITHRF_GLMDENOISE_RR.json").write_text("{}")
    read_aligned_trials(root)


@pytest.mark.parametrize(
    ("events", "betas", "expected"),
    [
        ({"run-1": 3}, {"run-1": 4}, ["run-1_betas.nii has 4", "run-1_events.tsv", "3 rows"]),
        ({"run-1": 3, "run-2": 2}, {"run-1": 2, "run-2": 3}, ["run-1_betas", "run-1_events"]),
        ({"run-1": 2, "run-3": 2}, {"run-1": 2, "run-2": 2}, ["No events file", "run-2_betas"]),
        ({"a": 2, "b": 2}, {"a": 2, "b": 2}, ["a_betas.nii", "b_betas.nii", "tell their trials"]),
        ({"a_run-1": 2, "b_run-1": 2}, {"run-1": 2}, ["a_run-1_events", "b_run-1_events"]),
        ({"ses-1_run-1": 2}, {"ses-1": 2, "ses-1_run-1": 2}, ["tell their trials"]),
        ({"ses-pre": 2, "ses-post": 2}, {"all": 4}, ["ses-pre", "ses-post", "their order"]),
        ({"task-a_run-1": 2, "task-b_run-2": 2}, {"all": 4}, ["task-a", "task-b", "their order"]),
        ({"sub-1": 2, "sub-2": 2}, {"all": 4}, ["sub-1_events", "sub-2_events"]),
        ({"all": 2}, {"run-1": 2, "run-2": 2}, ["all_events.tsv matches both"]),
        ({"all": 4}, {"run-1": 2, "run-2": 2}, ["run-1_betas.nii has 2", "all_events.tsv"]),
    ],
)
def test_ambiguous_or_unequal_files_are_named(root, events, betas, expected):
    for stem, count in events.items():
        write_events(root / f"{stem}_events.tsv", range(1, count + 1))
    for stem, count in betas.items():
        write_betas(root / f"{stem}_betas.nii", range(1, count + 1))
    message = read_error(root)
    assert all(text in message for text in expected), message


def test_other_errors_name_their_cause(root):
    write_run(root, "sub-1_run-1", [1, 99])
    assert "sub-1_run-1_events.tsv, line 3" in read_error(root)
    write_run(root, "sub-1_run-1", [1, 2])
    assert "`data.mask`" in read_error(root, mask="mask.nii")
    write_betas(root / "sub-2_mask.nii", [1])
    assert "sub-2_mask.nii, but the betas are those of sub-1" in read_error(root, mask="*mask.nii")
    write_events(root / "sub-1_run-1_events.tsv", [1, 2], subject=["a", "b"])
    assert "'subject' in" in read_error(root)
    (root / "sub-1_run-1_events.tsv").write_text("onset\tduration\n0\t1\n")
    assert "a column called 'stim_file'" in read_error(root)
    write_events(root / "sub-1_run-1_events.tsv", [0, 0])
    assert "n/a or empty in all rows" in read_error(root)
    write_events(root / "sub-1_run-1_events.tsv", [1, 2])
    shutil.rmtree(root / "stimuli")
    assert "There is no directory" in read_error(root)


def test_the_real_bids_events_agree_with_pandas(real_data, tmp_path):
    (source,) = (real_data / "format_samples").glob("*_events.tsv")
    expected = pd.read_csv(shutil.copy(source, tmp_path), sep="\t").dropna(subset="stim_file")
    names, _ = write_images(tmp_path / "scratch", len(expected))
    for name, stim_file in zip(names, expected["stim_file"], strict=True):
        (tmp_path / "stimuli" / stim_file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "scratch" / name, tmp_path / "stimuli" / stim_file)
    write_betas(tmp_path / "sub-01_ses-imagenet01_run-4_betas.nii", expected["onset"])
    trials = read_dataset(tmp_path, ReadOptions())
    (subject,) = trials.subjects
    actual = [trials.stimuli[index].name for index in subject.image_indices]
    assert actual == expected["stim_file"].tolist()
    betas = subject.read_responses(torch.arange(len(actual)))
    np.testing.assert_allclose(betas[:, 0], expected["onset"], 1e-6)
    labels = subject.labels[["session", "run", "task"]].drop_duplicates().to_numpy().tolist()
    assert (subject.name, labels) == ("sub-01", [["imagenet01", "4", "imagenet"]])
