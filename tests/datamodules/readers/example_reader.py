"""The example reader of the contributor's guide."""

import numpy as np
import pandas as pd

from datamodules.errors import InputError
from datamodules.readers import Reader
from datamodules.readers.arrays import StoredTrials
from datamodules.readers.joining import join_images
from datamodules.recording import SubjectTrials, Trials


class NpzReader(Reader):
    description = "images/ with recording.npz"

    def recognize_format(self):
        return (self.root / "recording.npz").is_file()

    def read_trials(self, options):
        path = self.root / "recording.npz"
        with np.load(path) as arrays:
            names, responses = pd.Series(arrays["images"]), arrays["responses"]
        stimuli, image_indices, copies = join_images(
            names,
            self.root / "images",
            lambda trial, problem: InputError(f"{path}, trial {trial}: {problem}"),
        )
        targets = pd.DataFrame({"target": [f"v{index}" for index in range(responses.shape[1])]})
        subject = SubjectTrials("", targets, image_indices, StoredTrials((responses,)))
        return Trials(stimuli, ["train"] * len(stimuli), [subject], {"copy_of_another": copies})
