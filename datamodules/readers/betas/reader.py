"""The reader of a lab's betas, with their events, stimuli, masks and ROIs."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.errors import InputError, format_truncated_list
from datamodules.io.tables import Table, unify_case
from datamodules.readers import Reader, ReadOptions
from datamodules.readers.betas import pairing
from datamodules.readers.betas.events import read_subject_events
from datamodules.readers.betas.files import open_betas
from datamodules.readers.betas.pairing import Block, StudyFile
from datamodules.readers.betas.settings import DEFAULT_BETAS, DEFAULT_EVENTS
from datamodules.readers.betas.store import describe_missing_targets, load_betas
from datamodules.readers.betas.targets import select_targets
from datamodules.readers.joining import join_images, normalize_image_names
from datamodules.readers.table import parse_splits
from datamodules.recording import SubjectTrials, Trials


class BetasReader(Reader):
    """Reads the files that `data.betas`, `data.events`, `data.mask` and `data.rois` name."""

    description = "stimuli/ with BIDS events and the files that `data.betas` names"
    tasks = ("fmri",)
    selects_subjects = True

    def recognize_format(self) -> bool:
        """Return whether `root` has events files."""
        return pairing.has_events(self.root)

    def read_trials(self, options: ReadOptions) -> Trials:
        """Check the selected subjects' headers, events and images, then read their betas."""
        blocks_by_subject, notes = self._pair_files(options)
        masks = pairing.find_files(self.root, options.betas.mask, "mask")
        rois = pairing.find_files(self.root, options.betas.rois, "rois")
        files, events = {}, {}
        for name, blocks in blocks_by_subject.items():
            files[name] = [[open_betas(file.path) for file in block.betas] for block in blocks]
            first_parts = [parts[0] for parts in files[name]]
            events[name] = read_subject_events(blocks, first_parts, options.label_columns)
            if (events[name]["image"] == "").all():
                raise InputError(
                    f"'stim_file' is n/a or empty in all rows of {blocks[0].events[0].path}. Name "
                    "each trial's image there, or narrow `data.betas` and `data.events`."
                )
        trials = pd.concat(table.assign(subject=name) for name, table in events.items()).fillna("")
        trials = trials[trials["image"] != ""]
        for column in set(options.label_columns).intersection(trials) - {"image", "category"}:
            trials[column] = unify_case(trials[column])
        table = Table(self.root, trials, "file")
        directory = self._find_stimuli(next(iter(blocks_by_subject.values()))[0].events[0].path)
        names = _remove_directory(trials["image"], directory)
        stimuli, image_indices, copies = join_images(names, directory, table.create_error, True)
        splits = parse_splits(table, stimuli, image_indices)

        subjects = []
        for name, blocks in blocks_by_subject.items():
            mask_paths = pairing.select_subject_files(masks, name, "mask")
            roi_paths = pairing.select_subject_files(rois, name, "rois")
            selection = select_targets(self.root, files[name], mask_paths, roi_paths)
            rows = np.flatnonzero(events[name]["image"] != "")
            stored = load_betas(selection.blocks, selection.locations)
            lines = [_describe_blocks(blocks, len(events[name]) - len(rows)), *selection.notes]
            lines += describe_missing_targets(stored, selection.blocks)
            notes += [f"{name}: {line}" if name else line for line in lines]
            stored = replace(stored, rows=rows)
            is_subject = (trials["subject"] == name).to_numpy()
            labels = trials[is_subject].drop(columns="subject")
            indices = image_indices[is_subject.nonzero()[0]]
            subjects.append(
                SubjectTrials(name, selection.targets, indices, stored, labels, selection.grids)
            )
        return Trials(stimuli, splits, subjects, {"copy_of_another": copies}, notes=notes)

    def _pair_files(self, options: ReadOptions) -> tuple[dict[str, list[Block]], list[str]]:
        """Return the selected subjects' blocks, and a note on any events that have no betas."""
        betas = pairing.find_files(self.root, options.betas.betas, "betas") or self._find_betas()
        events = pairing.find_files(self.root, options.betas.events or DEFAULT_EVENTS, "events")
        groups = defaultdict(list)
        for files in pairing.group_betas(betas):
            groups[pairing.find_subject(files[0], events)].append(files)
        selected = options.select_subjects(list(groups))
        blocks = {
            name: [pairing.pair_events(files, events) for files in groups[name]]
            for name in groups
            if name in selected
        }
        used = {file.name for items in blocks.values() for block in items for file in block.events}
        unused = [
            file.name
            for file in events
            if file.name not in used
            and pairing.find_subject(file, []) not in groups.keys() - blocks
        ]
        return blocks, [f"Events without betas: {format_truncated_list(unused)}"] * bool(unused)

    def _find_betas(self) -> list[StudyFile]:
        matches = (pairing.match_pattern(self.root, pattern) for pattern in DEFAULT_BETAS)
        if not (files := [file for files in matches for file in files]):
            raise InputError(
                f"No file below {self.root} is named like {', '.join(DEFAULT_BETAS)}. Set "
                "`data.betas`. `data.events`, `data.mask` and `data.rois` apply only to such files."
            )
        return files

    def _find_stimuli(self, events_path: Path) -> Path:
        """Return the image directory of `root`, or of the BIDS data set that holds the events."""
        parents = Path(os.path.abspath(events_path)).parents  # noqa: PTH100 (keeps symlinks)
        datasets = [path for path in parents if (path / "dataset_description.json").is_file()]
        candidates = [self.root / "stimuli", self.root / "images"]
        candidates += [path / "stimuli" for path in datasets]
        if (directory := next(filter(Path.is_dir, candidates), None)) is None:
            raise InputError(
                f"There is no directory {candidates[0]}, which must hold the files that "
                f"'stim_file' names in {events_path}."
            )
        return directory


def _remove_directory(names: "pd.Series[str]", directory: Path) -> "pd.Series[str]":
    """Make names such as `stimuli/cat.png` relative to `directory`, as BIDS requires."""
    names = normalize_image_names(names).str.removeprefix("bids::")
    is_ambiguous = (directory / directory.name).exists()
    return names if is_ambiguous else names.str.removeprefix(f"{directory.name}/")


def _describe_blocks(blocks: list[Block], blank_count: int) -> str:
    betas = format_truncated_list((file.name for block in blocks for file in block.betas), 2)
    events = dict.fromkeys(file.name for block in blocks for file in block.events)
    skipped = f"; skipped the betas of {blank_count:,} blanks" * bool(blank_count)
    return f"Paired {betas} with {format_truncated_list(events, 2)}{skipped}"
