"""Images inside NWB files, written by pynwb."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hdmf.build import BuildManager
from PIL import Image
from pynwb import NWBHDF5IO, get_type_map
from pynwb.base import ImageReferences, Images
from pynwb.image import GrayscaleImage, ImageSeries, IndexSeries, OpticalSeries, RGBAImage, RGBImage
from pynwb.spec import NWBDatasetSpec, NWBGroupSpec, NWBNamespaceBuilder

from datamodules import InputError
from datamodules.image_inputs import load_stimuli
from datamodules.readers import ReadOptions, read_dataset
from datamodules.readers.spikes.options import SpikeOptions
from datamodules.simulators import Simulation
from datamodules.simulators.spike_files import simulate_nwb
from datamodules.spikes import NwbSettings, TrialColumns, Windows
from tests.spikes import create_nwb, fit_spikes, get_rates, load_spikes, save_nwb

# 6 images of 5 rows and 8 columns. They are shown in `ORDER`, and evoke 1 + index spikes.
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 8, 4), np.uint8)
GRAY, RGB = PIXELS[..., 0], PIXELS[..., :3]
ORDER = np.array([3, 0, 5, 1, 4, 2, 0, 3])
ONSETS_S = 1.0 + np.arange(len(ORDER))
NAMES = ["f.png", "e.png", "d.png", "c.png", "b.png", "a.png"]


def create_session(table_name="trials", **columns):
    nwb = create_nwb()
    nwb.add_unit(spike_times=np.repeat(ONSETS_S + 0.1, ORDER + 1))
    if columns:
        table = nwb.create_time_intervals(table_name, "presentations")
        for onset_s in ONSETS_S:
            table.add_interval(onset_s, onset_s + 0.25)
        for name, values in columns.items():
            table.add_column(name, name, list(values))
    return nwb


def create_collection(pixels, name="scenes", has_order=True):
    image_class = {(): GrayscaleImage, (3,): RGBImage, (4,): RGBAImage}[pixels.shape[3:]]
    images = list(map(image_class, NAMES, pixels))
    order = ImageReferences("order_of_images", images) if has_order else None
    return Images(name, images, order_of_images=order)


def create_series(pixels, name="scenes", **arguments):
    return ImageSeries(name=name, data=pixels, unit="n/a", rate=1.0, **arguments)


def write_table_session(root, *templates, **columns):
    nwb = create_session(**columns)
    for template in templates:
        nwb.add_stimulus_template(template)
    save_nwb(nwb, root / "session.nwb")


def read_trials(root, columns=None, **settings):
    spikes = SpikeOptions(Windows().spans, columns or TrialColumns(), nwb=NwbSettings(**settings))
    return read_dataset(root, ReadOptions(task="spikes", spikes=spikes))


def check_images(trials, expected, directory, trial_count=8):
    """Each trial's image must equal a PNG of the pixels that its spike count identifies."""
    (directory := directory / "png").mkdir(exist_ok=True)
    for index, pixels in enumerate(expected):
        Image.fromarray(pixels).save(directory / f"{index}.png")
    files, (subject,) = load_stimuli(directory), trials.subjects
    assert len(subject.image_indices) == trial_count
    counts = subject.read_responses(torch.arange(trial_count))[:, -1] / 5
    for index, count in zip(subject.image_indices.tolist(), counts.round().int(), strict=True):
        stimulus = pickle.loads(pickle.dumps(trials.stimuli[index]))
        np.testing.assert_array_equal(stimulus.decode(8), files[count - 1].decode(8))
        assert stimulus.pixel_digest == files[count - 1].pixel_digest


@pytest.mark.parametrize(
    ("create_template", "stored", "expected"),
    [
        (create_collection, PIXELS, PIXELS),
        (create_collection, GRAY / 255, GRAY),
        (create_series, RGB.astype(np.float32), RGB),
        (create_series, GRAY.astype(np.uint16) * 257, GRAY),
    ],
    ids=["RGBA", "gray to 1", "RGB floats", "16 bits"],
)
def test_an_index_series_presents_its_template(tmp_path, create_template, stored, expected):
    nwb, template = create_session(is_correct=ORDER > 2), create_template(stored)
    indices = np.where(ORDER == 4, -1, ORDER).astype(np.uint32)
    nwb.add_stimulus_template(template)
    link = template if isinstance(template, Images) else create_collection(GRAY)
    series = IndexSeries("shown", indices, "N/A", indexed_images=link, timestamps=ONSETS_S)
    if link is not template:  # AllenSDK writes this link, which pynwb's constructor now rejects.
        series.fields["indexed_timeseries"] = template
        del series.fields["indexed_images"]
    nwb.add_stimulus(series)
    save_nwb(nwb, tmp_path / "session.nwb")
    trials = read_trials(tmp_path)
    check_images(trials, expected, tmp_path, 7)
    assert trials.excluded_trial_counts["blank"] == 1
    assert trials.notes[-1].endswith("by index, 8 px wide and 5 high")


def test_a_series_of_presented_frames_may_be_transposed_and_bgr(tmp_path):
    nwb, frames = create_session(), RGB[ORDER].swapaxes(1, 2)[..., ::-1]
    series = OpticalSeries(
        name="shown",
        data=frames,
        unit="n/a",
        timestamps=ONSETS_S,
        distance=0.7,
        field_of_view=[0.4, 0.25],
        orientation="upper left",
    )
    nwb.add_stimulus(series)
    save_nwb(nwb, tmp_path / "session.nwb")
    with pytest.raises(InputError, match=r"first image axis as the width.*`data.nwb.image_axes`"):
        read_trials(tmp_path)
    trials = read_trials(tmp_path, image_axes="xy", bgr=True)
    check_images(trials, RGB, tmp_path)
    assert (len(trials.stimuli), trials.excluded_images) == (6, {"copy_of_another": []})


@pytest.mark.slow
def test_a_table_refers_to_images_by_name_or_index(tmp_path):
    stems = [NAMES[index][0] for index in ORDER]
    templates = create_collection(RGB), create_series(GRAY, "movie")
    write_table_session(tmp_path, *templates, image=stems, frame=ORDER * 1.0, number=ORDER + 1)
    check_images(read_trials(tmp_path), RGB, tmp_path)
    frame, number = TrialColumns(image="frame"), TrialColumns(image="number")
    check_images(read_trials(tmp_path, frame, images="scenes"), RGB, tmp_path)
    check_images(read_trials(tmp_path, number, images="movie", first_index=1), GRAY, tmp_path)
    with pytest.raises(InputError, match=r"/movie, .*/scenes\. Set `data.nwb.images`"):
        read_trials(tmp_path, frame)
    # Without the last image, indices from 1 would also be valid indices from 0.
    with pytest.raises(InputError, match=r"from 1 to 5, .* 6 images. Set `data.nwb.first_index`"):
        read_trials(tmp_path, TrialColumns(image="number", blanks=["6"]), images="movie")


def test_first_index_names_the_frames_and_a_blank_of_0_drops_no_image(tmp_path):
    write_table_session(tmp_path, create_series(GRAY), image=np.where(ORDER == 4, 0, ORDER + 1))
    trials = read_trials(tmp_path, TrialColumns(blanks=["0"]), first_index=1)
    check_images(trials, GRAY, tmp_path, 7)
    assert [image.name for image in trials.stimuli] == list("12346")


def test_first_index_selects_indices_although_the_names_are_numbers(tmp_path):
    images = list(map(GrayscaleImage, "543210", GRAY))
    order = ImageReferences("order_of_images", images)
    write_table_session(tmp_path, Images("scenes", images, order_of_images=order), image=ORDER)
    check_images(read_trials(tmp_path), GRAY[::-1], tmp_path)
    check_images(read_trials(tmp_path, first_index=0), GRAY, tmp_path)


def test_stray_workbooks_and_array_settings_leave_the_nwb_file_selected(tmp_path):
    write_table_session(tmp_path, create_series(GRAY), image=ORDER)
    for stem in ("trials", "images"):
        pd.DataFrame({"comment": ["unrelated"]}).to_excel(tmp_path / f"{stem}.xlsx")
    data = load_spikes(tmp_path, folds=2, array={"variable": "psth"})
    assert (get_rates(data)[:, 0, -1] / 5).tolist() == [1, 2, 3, 4, 5, 6]
    assert "`data.array` is not used" in (text := "".join(data.describe()))
    assert "Not searched for a 'category' column" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_templates", "message"),
    [
        (list, "stores no stimulus images. Put their files in images/"),
        (lambda: [create_series(GRAY[:5])], "from 0 to 5, .* has 5 images"),
        (lambda: [create_series(GRAY / 128 - 1)], "range from -0.9.* black and white are unknown"),
        (lambda: [create_series(GRAY * np.uint16(16))], "black and white are unknown"),
        (lambda: [create_series(RGB.transpose(0, 3, 1, 2))], "must have the axes frames, rows"),
        (lambda: [create_collection(RGB, has_order=False)], "no order_of_images"),
    ],
)
def test_ambiguous_images_are_rejected(tmp_path, create_templates, message):
    write_table_session(tmp_path, *create_templates(), image=ORDER)
    with pytest.raises(InputError, match=message):
        read_trials(tmp_path)


@pytest.mark.slow
def test_allen_visual_behavior_sessions_need_no_settings(tmp_path):
    builder = NWBNamespaceBuilder("Stimulus templates", "ndx-test-template", version="0.1.0")
    builder.include_type("ImageSeries", namespace="core")
    unwarped_spec = NWBDatasetSpec("Unwarped", "float", "unwarped", shape=[None] * 3)
    spec = NWBGroupSpec(
        "Template",
        neurodata_type_def="StimulusTemplate",
        neurodata_type_inc="ImageSeries",
        datasets=[unwarped_spec],
    )
    builder.add_spec("template.yaml", spec)
    builder.export("namespace.yaml", outdir=str(tmp_path))
    type_map = get_type_map()
    type_map.load_namespaces(str(tmp_path / "namespace.yaml"))
    unwarped, names = np.where(np.eye(5, 8), np.nan, GRAY), [f"im{9 - n:03}" for n in range(6)]
    template = type_map.get_dt_container_cls("StimulusTemplate", "ndx-test-template")(
        name="Natural_Images",
        data=PIXELS[..., 1],
        unwarped=unwarped,
        control=np.arange(6, dtype=np.uint8),
        control_description=names,
        unit="NA",
        timestamps=np.full(6, np.nan),
    )
    nwb = create_session(
        "Natural_Images_presentations",
        image_name=np.where(ORDER == 4, "omitted", np.take(names, ORDER)).tolist(),
        image_index=np.where(ORDER == 4, 6, ORDER),
        omitted=ORDER == 4,
    )
    nwb.add_trial(0.0, 9.0)
    nwb.add_stimulus_template(template)
    with NWBHDF5IO(tmp_path / "session.nwb", "w", manager=BuildManager(type_map)) as file:
        file.write(nwb)
    expected = np.nan_to_num(unwarped, nan=128).astype(np.uint8)
    check_images(read_trials(tmp_path), expected, tmp_path, 7)
    trials = read_trials(tmp_path, TrialColumns(image="image_index"), warped=True)
    check_images(trials, PIXELS[..., 1], tmp_path, 7)
    assert trials.stimuli[0].name == "im004"


def test_sessions_share_the_images_that_have_the_same_pixels(tmp_path):
    for name, pixels in {"day1": GRAY, "day2": GRAY[[0, 2, 1, 3, 4, 5]]}.items():
        (tmp_path / name).mkdir()
        write_table_session(tmp_path / name, create_series(pixels), image=ORDER)
    data = load_spikes(tmp_path, folds=2)
    assert data.names == ["0", "3", "4", "5", "day1/session/1", "day1/session/2"]
    assert (get_rates(data)[-2:, :, -1] / 5).tolist() == [[2, 3], [3, 2]]


@pytest.mark.slow
def test_stored_images_give_the_scores_of_image_files(tmp_path):
    simulation = Simulation(images=30, targets=8, repeats=3)
    simulate_nwb(tmp_path / "files", simulation)
    simulate_nwb(tmp_path / "stored", simulation, stores_images=True)
    assert not (tmp_path / "stored/images").exists()
    expected = fit_spikes(tmp_path / "files").scores.r
    for table in ("trials", "presentations"):
        result = fit_spikes(tmp_path / "stored", columns=TrialColumns(table))
        np.testing.assert_allclose(result.scores.r, expected, atol=1e-6)
