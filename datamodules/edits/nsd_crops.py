"""Mapping NSD's images to the COCO images that they were cropped from."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from datamodules.edits.boxes import Box
from datamodules.edits.coco import CocoFile
from datamodules.edits.objects import Annotation
from datamodules.errors import InputError, format_truncated_list
from datamodules.io.tables import read_table


def parse_nsd_id(name: str) -> int | None:
    """Return the 0-based NSD id in an image name. The names of the shared images are 1-based."""
    if match := re.search(r"nsd-(\d{5})(\.\w+)?$", name):
        return int(match[1])
    if match := re.search(r"shared\d{4}_nsd(\d{5})(\.\w+)?$", name):
        return int(match[1]) - 1
    return None


class NsdCrops:
    """The COCO ids and crop boxes of the images `names`, from `nsd_stim_info_merged.csv`."""

    def __init__(self, path: Path, names: Collection[str]) -> None:
        table = read_table(path, "nsdid", ["cocoid", "cropbox"])
        if "cocoid" not in table or "cropbox" not in table:
            raise InputError(f"{path} needs NSD's columns cocoId and cropBox. Check `nsd_info`.")
        ids = table.parse_numbers(["nsdid", "cocoid"])
        crop_texts = table.get_column("cropbox")
        rows_by_id = {nsd_id: row for row, nsd_id in enumerate(ids[:, 0].tolist())}
        # Image name -> (COCO id, fractions cropped at the top, bottom, left and right)
        self._crops: dict[str, tuple[float, list[float]]] = {}
        for name in names:
            if (row := rows_by_id.get(parse_nsd_id(name))) is None:
                continue
            text = crop_texts.iloc[row]
            crop = [float(number) for number in re.findall(r"-?\d*\.?\d+(?:e-?\d+)?", text)]
            if len(crop) != 4 or min(crop) < 0 or max(sum(crop[:2]), sum(crop[2:])) >= 1:
                problem = f"cropBox is '{text}'. Expected 4 fractions, like (0, 0, 0.125, 0.125)."
                raise table.create_error(table.index[row], problem)
            self._crops[name] = ids[row, 1], crop
        if not self._crops:
            raise InputError(
                f"{path} lists none of the images ({format_truncated_list(names, 3)}). Expected "
                "names like train-0001_nsd-00013.png or shared0001_nsd02951.png."
            )

    def crop_annotations(self, coco: CocoFile) -> dict[str, Annotation]:
        """Return the annotation, with `crop` set, of each image whose source is in `coco`."""
        annotations = {}
        for name, (coco_id, (top, bottom, left, right)) in self._crops.items():
            if coco_id in coco.file_names:
                uncropped = coco.parse_annotation(coco_id)
                if uncropped.shape is None:
                    raise InputError(f"{coco.path} lacks the width and height of {uncropped.name}.")
                height, width = uncropped.shape
                edges = left * width, top * height, (1 - right) * width, (1 - bottom) * height
                annotations[name] = replace(uncropped, crop=Box(*map(round, edges)))
        return annotations
