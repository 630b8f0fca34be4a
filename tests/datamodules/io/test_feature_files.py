"""Feature files are joined to images by name."""

import numpy as np
import pandas as pd
import pytest
import torch

from datamodules import InputError
from datamodules.copies import merge_copies
from datamodules.images import InMemoryStimulus
from datamodules.io.feature_files import attach_feature_files, write_feature_file

NAMES = ["a.png", "caf\xe9.png", "sub/c.png"]
FEATURES = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def stimuli():
    """The images in NAMES, of which the first has a copy named z.png."""
    pixels = [np.full((2, 2, 3), level, np.uint8) for level in (0, 1, 2, 0)]
    return merge_copies(list(map(InMemoryStimulus.from_pixels, [*NAMES, "z.png"], pixels)))[0]


def stack_band(stimuli, band):
    return torch.stack([stimulus.features[band] for stimulus in stimuli]).numpy()


def test_rows_are_joined_by_name_in_each_format(tmp_path, stimuli):
    write_feature_file(tmp_path / "maps.npz", NAMES[::-1], FEATURES.reshape(3, 2, 2)[::-1])
    table = pd.DataFrame(FEATURES).add_prefix("f").assign(Image=NAMES).iloc[[1, 2, 0]]
    table.to_csv(tmp_path / "commas.csv")
    table.to_csv(tmp_path / "tabs.tsv", sep="\t", index=False)
    np.save(tmp_path / "unnamed.npy", FEATURES)
    attached, lines = attach_feature_files(tmp_path, stimuli)
    assert attached == stimuli
    assert list(attached[0].features) == ["commas", "maps", "tabs"]
    np.testing.assert_array_equal(stack_band(attached, "maps"), FEATURES.reshape(3, 2, 2))
    for band in ("commas", "tabs"):
        np.testing.assert_array_equal(stack_band(attached, band), FEATURES)
    assert lines[0].startswith("Band 'commas': 4 features")
    assert lines[-1].startswith(f"Skipped in {tmp_path}: unnamed.npy")


@pytest.mark.parametrize(
    "names",
    [
        ["z.png", "cafe\u0301.png", "sub\\c.png"],
        ["./a.png", "caf\xe9", "sub/c"],
        [name.encode() for name in NAMES],
    ],
)
def test_names_match_copies_stems_and_other_spellings(tmp_path, stimuli, names):
    np.savez(tmp_path / "band.npz", image=names, features=FEATURES)
    attached, _ = attach_feature_files(tmp_path, stimuli)
    np.testing.assert_array_equal(stack_band(attached, "band"), FEATURES)


def test_unused_rows_and_arrays_are_reported(tmp_path, stimuli):
    np.savez(tmp_path / "band.npz", image=[*NAMES, "x", "z.png"], features=[1, 2, 3, 4, 1], mean=0)
    _, (line,) = attach_feature_files(tmp_path, stimuli)
    assert line.endswith("2 of its 5 rows are not used; skipped its arrays mean")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": ["a.png", "b.png", "sub/c.png"]}, "no row for 1 of 3 images: caf\xe9.png"),
        ({"image": ["a.png", "./a.png", "b.png"]}, "lists a.png more than once"),
        ({"image": [*NAMES, "z.png"], "features": [1, 2, 3, 4]}, "'a.png' and 'z.png' have ident"),
        ({"image": np.array(NAMES, dtype=object)}, "dtype=str"),
        ({"image": np.eye(3)}, "'image' has dtype float64"),
        ({"features": [1, 2, np.nan]}, "NaN.*'sub/c.png'"),
        ({"features": [np.inf, 2, 3]}, "infinite.*'a.png'"),
        ({"features": FEATURES.T}, "needs 3 rows"),
    ],
)
def test_invalid_arrays_are_rejected(tmp_path, stimuli, arrays, message):
    np.savez(tmp_path / "band.npz", **{"image": NAMES, "features": FEATURES} | arrays)
    with pytest.raises(InputError, match=message):
        attach_feature_files(tmp_path, stimuli)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("band.npz", "text", "Cannot read"),
        ("band.csv", "image\na.png\n", "only the column 'image'"),
        ("band.csv", "image,x\na.png,1\nb.png,\n", "NaN.*'b.png'"),
        ("band.csv", "image,x\na.png,cat\n", "'cat' in column 'x'"),
        ("valid.tsv", "image\tx\na.png\t1\n", "'valid' is defined twice"),
    ],
)
def test_invalid_files_are_rejected(tmp_path, stimuli, name, text, message):
    write_feature_file(tmp_path / "valid.npz", NAMES, FEATURES)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        attach_feature_files(tmp_path, stimuli)


def test_an_archive_with_other_keys_is_rejected(tmp_path, stimuli):
    np.savez(tmp_path / "band.npz", FEATURES)
    with pytest.raises(InputError, match=r"has the arrays \[arr_0\]"):
        attach_feature_files(tmp_path, stimuli)
