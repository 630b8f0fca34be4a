"""The output of spike sorters: Allen-style NWB sessions, Phy's label files and long recordings."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from datamodules import InputError
from datamodules.limits import MAX_AXIS_LENGTH
from datamodules.spikes import TrialColumns, Windows
from tests.helpers import write_images
from tests.spikes import create_nwb, get_rates, get_units, load_spikes, read_single_trials, save_nwb

ALLEN_COLUMNS = TrialColumns("natural_scenes_presentations", image="frame", blanks=["-1"])
# 100 spikes/s, with no spike on a window's edge
REGULAR_SPIKE_TIMES_S = np.arange(0.005, 45, 0.01)


def write_allen_session(root, invalid_tags=()):
    """Units 0 and 1 on probeA and 2 to 4 on probeB; each tag list invalidates 5 of 40 trials."""
    for number, name in enumerate(write_images(root / "images", 10)[0]):
        (root / "images" / name).rename(root / f"images/{number}.png")
    nwb = create_nwb()
    nwb.add_electrode_column("valid_data", "valid_data")
    groups = [
        nwb.create_electrode_group(name, "probe", "See electrodes", nwb.create_device(name))
        for name in ("probeA", "probeB")
    ]
    for number, probe, location, is_valid in [
        (904, 1, "None", True),
        (903, 1, "LGd", False),
        (902, 1, "VISl", True),
        (901, 0, "VISp", True),
    ]:
        nwb.add_electrode(id=number, group=groups[probe], location=location, valid_data=is_valid)
    for name in ("peak_channel_id", "quality"):
        nwb.add_unit_column(name, name)
    qualities = ["good", "noise", "good", "good", "good"]
    for channel, quality in zip([901, 901, 902, 903, 904], qualities, strict=True):
        nwb.add_unit(spike_times=REGULAR_SPIKE_TIMES_S, peak_channel_id=channel, quality=quality)
    table = nwb.create_time_intervals(ALLEN_COLUMNS.table, "stimuli")
    for name in ("frame", "stimulus_block"):
        table.add_column(name, name)
    for trial in range(41):
        frame = -1.0 if trial == 40 else float(trial % 10)
        labels = {"frame": frame, "stimulus_block": float(frame > 4), "tags": ["stimulus"]}
        table.add_interval(trial + 1.0, trial + 1.25, **labels)
    for index, tags in enumerate(invalid_tags):
        nwb.add_invalid_time_interval(5 * index + 0.5, 5 * index + 5.5, tags=tags)
    save_nwb(nwb, root / "session_1.nwb")


def test_allen_units_get_the_peak_channels_area_and_noise_is_excluded(tmp_path):
    write_allen_session(tmp_path)
    save_nwb(create_nwb(), tmp_path / "probe_7_lfp.nwb")
    data = load_spikes(tmp_path, columns=ALLEN_COLUMNS)
    assert get_units(data).roi.to_dict() == {"0": "VISp", "2": "VISl", "4": ""}
    assert data.summarize_exclusions()["units"] == {"noise": 1, "invalid_electrode": 1}
    assert data.summarize_exclusions()["files"] == ["probe_7_lfp.nwb"]
    assert "1 of 3 units have no area" in data.describe()
    labels = read_single_trials(tmp_path, ALLEN_COLUMNS).labels
    assert list(labels.stimulus_block) == ["0"] * 20 + ["1"] * 20
    assert not {"tags", "session"} & set(labels)

    test_data = load_spikes(tmp_path, "test", {"": set("01234")}, columns=ALLEN_COLUMNS)
    assert list(get_units(test_data).index) == list("01234")
    with pytest.raises(InputError, match="holds spike times"):
        load_spikes(tmp_path, columns=ALLEN_COLUMNS, signal="continuous")
    (tmp_path / "session_1.nwb").unlink()
    with pytest.raises(InputError, match="no sorted spikes in probe_7_lfp"):
        load_spikes(tmp_path)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (["EcephysProbe", "7", "ProbeB"], [0, 5, 5]),
        (["probeA"], [5, 0, 0]),
        (["EcephysProbe", "9", "probeF"], [0, 0, 0]),
        (["EcephysSession", "1", "stimulus"], [5, 5, 5]),
        (["EcephysSession", "1", "all_probes"], [5, 5, 5]),
    ],
)
def test_invalid_times_apply_to_the_probe_that_they_name(tmp_path, tags, expected):
    write_allen_session(tmp_path, [tags])
    data = load_spikes(tmp_path, columns=ALLEN_COLUMNS)
    rates = read_single_trials(tmp_path, ALLEN_COLUMNS).read_responses(torch.arange(40))
    assert rates.view(40, 5, 22)[:, ::2].isnan().any(2).sum(0).tolist() == expected
    assert data.summarize_exclusions()["trials"].get("invalid_times_of_some_units", 0) == max(
        expected
    )


def write_phy(directory, samples, clusters, image_numbers=range(10), **columns):
    directory.mkdir(exist_ok=True)
    np.save(directory / "spike_times.npy", samples)
    np.save(directory / "spike_clusters.npy", clusters)
    (directory / "params.py").write_text("sample_rate = 30000.")
    onsets = {"image": [f"img{n + 1}" for n in image_numbers] * 4, "onset_s": range(1, 41)}
    pd.DataFrame(onsets | columns).to_csv(directory / "onsets.csv", index=False)


def write_regular_phy(directory, *args, **columns):
    samples = (30000 * REGULAR_SPIKE_TIMES_S).round().astype(np.uint64).repeat(4)
    write_phy(directory, samples, np.arange(len(samples)) % 4, *args, **columns)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("cluster_groups.csv", "cluster_id\tgroup"),
        ("cluster_groups.csv", "cluster_id,group"),
        ("cluster_info.tsv", "cluster_id\tgroup"),
        ("cluster_info.tsv", "id\tgroup"),
    ],
)
def test_phy_curation_is_read_from_each_of_its_files(tmp_path, name, header):
    write_images(tmp_path / "images", 10)
    write_regular_phy(tmp_path)
    (tmp_path / "cluster_group.tsv").write_text("cluster_id\tKSLabel\n0\tmua\n1\tgood\n3\tmua\n")
    rows = "0\tgood\n1\tnoise\n2\t\n3\tnoise\n".replace("\t", header[-6])
    (tmp_path / name).write_text(f"{header}\n{rows}")
    data = load_spikes(tmp_path)
    assert get_units(data).quality.to_dict() == {"0": "good", "2": ""}
    assert data.summarize_exclusions()["units"] == {"noise": 2}


def test_pooled_sessions_keep_the_labels_that_merged_trials_agree_on(tmp_path):
    def get_labels():
        return read_single_trials(tmp_path).labels

    write_images(tmp_path / "images", 20)
    write_regular_phy(tmp_path / "day1", block="a", fold=[1, 2] * 20)
    write_regular_phy(tmp_path / "day2", block="b", fold=[1, 2] * 20)
    assert get_labels().fold.value_counts().to_dict() == {"1": 20, "2": 20}
    assert not {"block", "session"} & set(get_labels())
    write_regular_phy(tmp_path / "day1")
    write_regular_phy(tmp_path / "day2", range(10, 20))
    assert get_labels().session.value_counts().to_dict() == {"day1": 40, "day2": 40}
    write_regular_phy(tmp_path / "day1", session="am")
    write_regular_phy(tmp_path / "day2", session=["am"] * 10 + ["pm"] * 30)
    assert get_labels().session.value_counts().to_dict() == {"am": 40, "pm": 30}


def test_a_phy_recording_may_exceed_the_axis_length_limit(tmp_path):
    write_images(tmp_path / "images", 10)
    # Two units with 16 spikes in every sample
    samples = np.arange(MAX_AXIS_LENGTH // 32 + 1, dtype=np.int32).repeat(32)
    clusters = np.resize(np.uint8([3, 7]), len(samples))
    write_phy(tmp_path, samples, clusters, onset_s=np.arange(1, 41) / 2)
    responses = load_spikes(tmp_path).recording.subjects[0].responses
    torch.testing.assert_close(responses, torch.full((10, 44), 16 * 30000.0))
    shutil.rmtree(tmp_path)


@pytest.mark.slow
def test_units_are_filtered_by_their_nwb_and_electrode_columns(tmp_path):
    def list_units(condition):
        return list(get_units(load_spikes(tmp_path, columns=ALLEN_COLUMNS, units=condition)).index)

    write_allen_session(tmp_path)
    assert list_units("peak_channel_id > 901 and electrode_group == 'probeB'") == ["2", "4"]
    assert list_units("electrode_id == 904 or id == 0") == ["0", "4"]
    data = load_spikes(tmp_path, columns=ALLEN_COLUMNS, units="valid_data and area != 'visl'")
    assert list(get_units(data).index) == ["0"]
    assert set(get_units(data)) == {"roi", "quality", "subject"}
    assert data.summarize_exclusions()["units"] == {
        **{"noise": 1, "invalid_electrode": 1},
        **{"missing_value_in_the_unit_filter": 1, "unit_filter": 1},
    }


def test_phy_units_are_filtered_by_any_cluster_file(tmp_path):
    write_images(tmp_path / "images", 10)
    for day in ("day1", "day2"):
        write_regular_phy(tmp_path / day)
        (tmp_path / day / "cluster_ContamPct.tsv").write_text(
            "cluster_id\tContamPct\n3\t9.5\n2\tinf\n1\t100.0\n0\t2\n7\t0\n"
        )
    (tmp_path / "day2/cluster_info.tsv").write_text("cluster_id\tdepth\n0\t900\n3\t1000\n")
    data = load_spikes(tmp_path, units="ContamPct < 10 and (depth is None or depth > 950)")
    assert list(get_units(data).index) == ["day1:0", "day1:3", "day2:3"]


def test_real_kilosort_4_output_equals_a_direct_count(real_data, tmp_path):
    source = real_data / "format_samples" / "kilosort4"
    shutil.copytree(source, tmp_path / "sorted", copy_function=shutil.copyfile)
    samples, clusters = (np.load(source / f"spike_{name}.npy") for name in ("times", "clusters"))
    onsets = np.linspace(30000, samples.max() - 30000, 20).astype(int)
    names = write_images(tmp_path / "images", 20)[0]
    pd.DataFrame({"image": names, "onset_sample": onsets}).to_csv(tmp_path / "onsets.csv")
    labels = pd.read_csv(source / "cluster_KSLabel.tsv", sep="\t", index_col=0).KSLabel
    expected = np.zeros((20, len(labels), 22))
    for trial, onset in enumerate(onsets):
        for window, (start_ms, end_ms) in enumerate(Windows().spans):
            is_inside = (samples >= onset + 30 * start_ms) & (samples < onset + 30 * end_ms)
            counts = np.bincount(clusters[is_inside], minlength=len(labels))
            expected[trial, :, window] = counts * 1000 / (end_ms - start_ms)
    assert expected.mean() > 1
    for condition, kept in [(None, labels), ("KSLabel == 'good'", labels[labels == "good"])]:
        data = load_spikes(tmp_path, units=condition)
        assert get_units(data).quality.to_dict() == kept.rename(str).to_dict()
        rows = list(map(names.index, data.names))
        np.testing.assert_allclose(get_rates(data), expected[rows][:, kept.index], rtol=1e-6)
