"""Trial tables with column aliases, behavioral columns, missing-value codes and mixed case."""

import numpy as np
import pandas as pd
import pytest
import torch

from datamodules import InputError, ResponseDataModule
from datamodules.readers.table import read_table_layout
from tests.helpers import write_images

TRIAL_COUNT = 40
RESPONSES = np.random.default_rng(0).standard_normal((TRIAL_COUNT, 3))
TWO_SUBJECTS = np.repeat(["p1", "p2"], 20)


@pytest.fixture(params=["csv", "npy"])
def read_layout(tmp_path, request):
    """Return a function that writes and reads 2 trials of 20 images, with extra `columns`."""
    names, _ = write_images(tmp_path / "images", 20)

    def write_and_read(columns, responses=RESPONSES):
        trials = pd.DataFrame({"image": names * 2} | columns)
        if request.param == "csv":
            trials[["V1", "V4", "FFA"]] = responses
            trials.to_csv(tmp_path / "responses.csv", index=False)
        else:
            trials.to_csv(tmp_path / "trials.csv", index=False)
            np.save(tmp_path / "responses.npy", responses.astype(np.float32))
        return read_table_layout(tmp_path)

    return write_and_read


only_csv = pytest.mark.parametrize("read_layout", ["csv"], indirect=True)


def count_trials(trials):
    return {subject.name: len(subject.image_indices) for subject in trials.subjects}


def get_targets(trials):
    return trials.subjects[0].targets["target"].tolist()


@pytest.mark.parametrize("name", ["participant_id", "Participant", "sub", "subjID", "monkey"])
@pytest.mark.parametrize("subjects", [("p1", "p2"), ("1", "2")])
def test_subject_column_aliases_are_recognized(read_layout, name, subjects):
    trials = read_layout({name: np.repeat(subjects, 20)})
    assert count_trials(trials) == dict.fromkeys(subjects, 20)
    assert len(get_targets(trials)) == 3


def test_subjects_are_recognized_by_their_values(read_layout):
    trials = read_layout({"who": np.repeat(["sub-01", "sub-02"], 20)})
    assert count_trials(trials) == {"sub-01": 20, "sub-02": 20}


def test_ambiguous_subject_column_is_rejected(read_layout):
    with pytest.raises(InputError, match=r"participant, monkey.*to 'subject'"):
        read_layout({"participant": TWO_SUBJECTS, "monkey": np.repeat(list("abcd"), 10)})
    with pytest.raises(InputError, match="'animal' has one value per image"):
        read_layout({"animal": ["cat", "dog"] * 20})
    assert count_trials(read_layout({"animal": [0, 1] * 20})) == {"": 40}


def test_labels_have_canonical_names_and_unified_case(read_layout):
    columns = {"ses": ["Pre", "pre", "post", "POST"] * 10, "Run Number": 2, "fold_id": 3}
    (subject,) = read_layout(columns).subjects
    assert subject.labels["session"].tolist() == ["Pre", "Pre", "post", "post"] * 10
    assert subject.labels[["run", "fold"]].drop_duplicates().to_numpy().tolist() == [["2", "3"]]


@only_csv
def test_additional_label_columns_have_unified_case(read_layout, tmp_path):
    read_layout({"concept": ["Dog", "dog"] * 20})
    (subject,) = read_table_layout(tmp_path, label_columns=["concept"]).subjects
    assert set(subject.labels["concept"]) == {"Dog"}


def test_names_that_differ_by_case_are_merged(read_layout, tmp_path):
    rows = ["anna,V1,Early", "Anna,V4,early;Ventral", "ANNA,FFA,VENTRAL"]
    (tmp_path / "targets.csv").write_text("\n".join(["participant_id,target,roi", *rows]))
    trials = read_layout(
        {"subject": ["ANNA", "anna"] * 20, "category": np.repeat(["Ab", "ab"], 20)}
    )
    assert count_trials(trials) == {"ANNA": 40}
    assert trials.subjects[0].targets["roi"].tolist() == ["Early", "Early;Ventral", "Ventral"]
    assert {category for _, category in trials.categories} == {"Ab"}


@only_csv
def test_behavior_and_timing_are_labels(read_layout, tmp_path):
    names = ["rt", "onset", "Reaction Time (ms)", "key_resp.rt", "trialNumber", "stim_onset_s"]
    columns = dict.fromkeys(names, abs(RESPONSES[:, 0])) | {"correct": 1, "acc": [0, 1] * 20}
    trials = read_layout(columns | {"trial_type": "image"})
    assert get_targets(trials) == ["V1", "V4", "FFA"]
    assert set(columns) < set(trials.subjects[0].labels)
    (tmp_path / "targets.csv").write_text("target\nrt\nV1\n")
    assert get_targets(read_layout(columns)) == ["rt", "V1"]


@only_csv
def test_regions_named_like_labels_are_targets(read_layout):
    names = ["SUB", "ACC", "RT", "rt_FFA", "time_100", "response"]
    trials = read_layout(dict.fromkeys(names, RESPONSES[:, 0]))
    assert get_targets(trials) == [*names, "V1", "V4", "FFA"]


@only_csv
@pytest.mark.parametrize(
    ("name", "values"),
    [("t0", np.arange(40) * 4.1), ("seen", [0, 1] * 20), ("response", [1, 3, 2, 2] * 10)],
)
def test_ambiguous_target_must_be_listed(read_layout, name, values):
    with pytest.raises(InputError, match=rf"'{name}'.*targets\.csv"):
        read_layout({name: values})


@only_csv
def test_sparse_counts_are_targets(read_layout):
    counts = np.random.default_rng(0).binomial(1, [0.05, 0.3, 0.6], (TRIAL_COUNT, 3))
    assert get_targets(read_layout({}, counts)) == ["V1", "V4", "FFA"]


@pytest.mark.parametrize("code", [-999, 9999, -32768, -99, -999.9, 1e20])
def test_missing_value_code_is_rejected(read_layout, code):
    responses = RESPONSES.copy()
    responses[27, 1] = code
    with pytest.raises(InputError, match=r"(line 29|row 27): in the target '(V4|1)', .* a code"):
        read_layout({"subject": TWO_SUBJECTS}, responses)


def test_responses_csv_with_different_targets_per_subject(tmp_path):
    names, _ = write_images(tmp_path / "images", 4)
    rows = [
        f"{name},{subject},1,{index},{10 * index},left"
        for subject in "ba"
        for index, name in enumerate(names)
    ]
    (tmp_path / "responses.csv").write_text("\n".join(["image,subject,run,x,y,hand", *rows]))
    (tmp_path / "targets.csv").write_text("subject,target,ncsnr\na,y,1\nb,y,\nb,x,0.5\n")
    data = ResponseDataModule(tmp_path)
    data.setup("test")
    subject_a, subject_b = data.recording.subjects
    assert subject_a.responses.T.tolist() == [[0, 10, 20, 30]]
    assert subject_b.responses.T.tolist() == [[0, 10, 20, 30], [0, 1, 2, 3]]
    ceilings = subject_b.compute_noise_ceiling(torch.ones(4, dtype=bool))
    np.testing.assert_allclose(ceilings, [np.nan, 0.2**0.5])
