"""Files above the size limits are rejected before they are read."""

import numpy as np
import pytest

from datamodules import InputError, limits
from datamodules.io.image_files import find_images, open_stimuli
from datamodules.io.tables import read_table
from datamodules.readers.arrays import open_array


def create_sparse_file(path, byte_count):
    with path.open("wb") as file:
        file.truncate(byte_count)


def test_oversized_image_is_rejected(tmp_path):
    create_sparse_file(tmp_path / "a.png", limits.MAX_IMAGE_BYTES + 1)
    with pytest.raises(InputError, match=r"limit of 1\.0 GB"):
        open_stimuli(find_images(tmp_path))


def test_oversized_table_is_rejected(tmp_path):
    create_sparse_file(tmp_path / "a.csv", limits.MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match=r"limit of 500\.0 MB"):
        read_table(tmp_path / "a.csv", "image")


def test_oversized_array_is_rejected(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="the limit is 200,000,000,000 values"):
        open_array(tmp_path / "a.npy")
