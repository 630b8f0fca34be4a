"""Reading which images show which categories."""

import json

import numpy as np
import pandas as pd

from datamodules.labels import read_annotation_labels, read_table_labels


def test_labels_are_read_from_trials_and_from_cropped_annotations(tmp_path):
    names = ["nsd-00013", "nsd-00014", "nsd-00015"]
    rows = "train-0001_nsd-00013.png,Face\ntrain-0001_nsd-00013.png,Face\nnsd-00014,house\n"
    (tmp_path / "trials.csv").write_text("image,category\n" + rows)
    labels = read_table_labels(tmp_path, None, names, ["FACE"])
    np.testing.assert_equal(labels["face"].to_numpy(), [1, 0, np.nan])

    crop = '"(0, 0, 0.25, 0.25)"'
    (tmp_path / "info.csv").write_text(f"nsdId,cocoId,cropBox\n13,1,{crop}\n14,2,{crop}\n")
    coco = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 80, "height": 40} for n in (1, 2)],
        "categories": [{"id": 1, "name": "cup"}],
        "annotations": [
            {"image_id": n, "category_id": 1, "bbox": [x, 0, 10, 10]} for n, x in ((1, 5), (2, 15))
        ],
    }
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    labels = read_annotation_labels([tmp_path / "coco.json"], tmp_path / "info.csv", names, ["cup"])
    np.testing.assert_equal(labels["cup"].to_numpy(), [0, 1, np.nan])


def test_object_lists_are_parsed_with_common_separators(tmp_path):
    cells = ["dog ; Cat", "dog, cat", "['cat', 'hot dog']", "cat|dog", "catfish", "", "NA"]
    names = [f"{index}.png" for index in range(len(cells))]
    pd.DataFrame({"image": names, "objects": cells}).to_csv(tmp_path / "images.csv", index=False)
    labels = read_table_labels(tmp_path, None, names, ["cat", "dog"])
    np.testing.assert_equal(labels["cat"].to_numpy(), [1, 1, 1, 1, 0, 0, np.nan])
    assert labels["dog"].sum() == 3
