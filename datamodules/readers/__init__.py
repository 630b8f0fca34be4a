"""The `Reader` interface, and the registry of data formats for voxels and spikes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import ClassVar

from datamodules.errors import InputError, format_truncated_list
from datamodules.readers.array_settings import ArraySettings
from datamodules.readers.betas.settings import BetasSettings
from datamodules.readers.nsd_settings import NsdSettings
from datamodules.readers.spikes.options import SpikeOptions
from datamodules.recording import Trials

# Format name -> "module:Class", imported on demand. The first reader that recognizes a directory
# reads it, so a format that also has a trials.csv must precede the table layout.
READERS = {
    "table": "datamodules.readers.layout:TableReader",
    "nsd": "datamodules.readers.nsd:NsdReader",
    "algonauts": "datamodules.readers.algonauts:AlgonautsReader",
    "spike_table": "datamodules.readers.spikes.table:SpikeTableReader",
    "nwb": "datamodules.readers.spikes.nwb:NwbReader",
    "phy": "datamodules.readers.spikes.phy:PhyReader",
    "rasters": "datamodules.readers.spikes.rasters:RasterReader",
    "betas": "datamodules.readers.betas.reader:BetasReader",
    "array_file": "datamodules.readers.layout:ArrayFileReader",
    "spike_array_file": "datamodules.readers.spikes.table:SpikeArrayFileReader",
}
# A data directory that contains this file is reported as simulated in every output.
SIMULATED_MARKER_FILE = "SIMULATED.txt"
# Maps the names of all subjects in a data directory to the names of those to read.
SubjectSelector = Callable[[list[str]], Collection[str]]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The DataModule's settings that affect reading.

    Attributes:
        task: `fmri` or `spikes`. Only readers that support it are tried.
        select_subjects: Called once per read. By default it selects all subjects.
        label_columns: Additional trial columns that are labels, and never targets.
        nsd: Which betas to read from an NSD directory.
        betas: The paths of a lab's own fMRI files.
        array: The variable and axes of a response array.
        spikes: The windows, trial columns and signal type of the `spikes` task.
    """

    task: str = "fmri"
    select_subjects: SubjectSelector = list
    label_columns: Sequence[str] = ()
    nsd: NsdSettings | None = None
    betas: BetasSettings = field(default_factory=BetasSettings)
    array: ArraySettings | None = None
    spikes: SpikeOptions = field(default_factory=SpikeOptions)


class Reader(ABC):
    """Recognizes one format in the directory `root`, and reads its trials.

    Attributes:
        description: The format's files, for the error that lists the supported formats.
        tasks: The tasks whose DataModules accept the format.
        selects_subjects: Whether `read_trials` applies `options.select_subjects` itself, to skip
            the other subjects' files. Otherwise `read_dataset` applies it to the result.
        is_fallback: Whether all other readers take precedence, including those registered later.
    """

    description: ClassVar[str]
    tasks: ClassVar[tuple[str, ...]] = ("fmri", "spikes")
    selects_subjects: ClassVar[bool] = False
    is_fallback: ClassVar[bool] = False

    def __init__(self, root: Path) -> None:
        self.root = root

    @abstractmethod
    def recognize_format(self) -> bool:
        """Return whether `root` has this format."""

    @abstractmethod
    def read_trials(self, options: ReadOptions) -> Trials:
        """Read `root`, whose format was recognized; raise `InputError` for invalid files."""

    def describe_mismatch(self) -> str:
        """Return an optional sentence that explains why files in `root` were not recognized."""
        return ""


def find_reader(root: Path, options: ReadOptions) -> Reader:
    """Return the reader that `options` imply, or else the first that recognizes `root`."""
    if options.betas != BetasSettings():
        betas_class: type[Reader] = resolve_name(READERS["betas"])
        return betas_class(root)
    reader_classes: Iterable[type[Reader]] = map(resolve_name, READERS.values())
    rejected = []
    for reader_class in reader_classes:
        if options.task in reader_class.tasks:
            if not (reader := reader_class(root)).is_fallback and reader.recognize_format():
                return reader
            rejected.append(reader)
    has_named_file = options.array is not None and options.array.file is not None
    for reader in rejected:
        if reader.is_fallback and (has_named_file or reader.recognize_format()):
            return reader
    expected = "; or ".join(reader.description for reader in rejected)
    actual = format_truncated_list(sorted(path.name for path in root.iterdir()), 8) or "nothing"
    hints = "".join(f" {hint}" for reader in rejected if (hint := reader.describe_mismatch()))
    raise InputError(f"{root} should hold {expected}. It holds {actual}.{hints}")


def read_dataset(root: Path, options: ReadOptions) -> Trials:
    """Detect the format of the directory `root`, and read the selected subjects' trials."""
    reader = find_reader(root, options)
    trials = reader.read_trials(options)
    subjects = trials.subjects
    if not reader.selects_subjects:
        selected = options.select_subjects([subject.name for subject in subjects])
        subjects = [subject for subject in subjects if subject.name in selected]
    simulated = trials.simulated or (root / SIMULATED_MARKER_FILE).is_file()
    return replace(trials, subjects=subjects, simulated=simulated)
