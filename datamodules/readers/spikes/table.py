"""The table layout for spikes, with a time axis if it has bins."""

from dataclasses import replace

from datamodules.readers import ReadOptions
from datamodules.readers.arrays import StoredTrials
from datamodules.readers.layout import ArrayFileReader, TableReader, read_layout
from datamodules.readers.spikes.counts import BinnedSpikes, RateReader
from datamodules.readers.spikes.overlapping_bins import OverlappingBins, has_overlap
from datamodules.readers.spikes.signals import summarize_values
from datamodules.readers.spikes.trials import SpikeTrials


class SpikeTableReader(TableReader):
    """Reads (trials, units, bins) values, or one value per unit."""

    tasks = ("spikes",)
    selects_subjects = True

    def read_trials(self, options: ReadOptions) -> SpikeTrials:
        """Read the selected subjects, and scan their values."""
        layout = read_layout(self.root, options)
        trials, bins = layout.trials, layout.bins
        selected = options.select_subjects([subject.name for subject in trials.subjects])
        subjects, summaries, properties = [], [], {}
        for subject in (subject for subject in trials.subjects if subject.name in selected):
            stored, trial_count = subject.read_responses, len(subject.image_indices)
            assert isinstance(stored, StoredTrials)
            summaries.append(
                summarize_values(
                    stored.read_raw, trial_count, bins, layout.source, layout.value_unit
                )
            )
            if layout.unit_properties is not None:
                assert stored.columns is not None
                selected_rows = layout.unit_properties.take(stored.columns)
                properties[subject.name] = selected_rows.reset_index(drop=True)
            if bins is not None:
                source_class = OverlappingBins if has_overlap(bins) else BinnedSpikes
                spikes = source_class(stored, bins, layout.bin_source, options.spikes.signal)
                subject = replace(subject, read_responses=RateReader(spikes, options.spikes.spans))
            subjects.append(subject)
        return SpikeTrials(
            **vars(replace(trials, subjects=subjects)),
            trial_tables=[subject.labels for subject in subjects],
            value_summaries=summaries,
            excluded_trial_counts={"blank": layout.blank_count},
            unit_properties=properties,
            value_unit=layout.value_unit,
        )


class SpikeArrayFileReader(ArrayFileReader, SpikeTableReader):
    """Reads spikes from an array file or a workbook, if `root` has no other format."""

    tasks = ("spikes",)
