"""Where computed features are kept: on disk, and during a fit also on their device."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from datamodules.errors import InputError
from datamodules.io.feature_cache import FeatureCache
from encoders.features.resident import ResidentFeatures
from encoders.features.source import Feature
from encoders.features.writer import BackgroundWriter
from numerics.rows import assign_rows


class FeatureStore:
    """A cache per feature, behind the resident rows. Threads can add and read rows at once.

    Only between `keep_rows` and `close` do rows stay resident, and are written in the background.
    """

    def __init__(self, caches: Mapping[Feature, FeatureCache], device: torch.device) -> None:
        self.caches, self._device = caches, device
        self._resident: ResidentFeatures | None = None
        self._writer: BackgroundWriter | None = None
        self._keeps_cached_rows = False

    def keep_rows(self, image_count: int, include_cached: bool) -> None:
        """Keep the rows that are added from now on, and with `include_cached` those read."""
        self.close()
        self._resident = ResidentFeatures(image_count, self._device)
        self._writer, self._keeps_cached_rows = BackgroundWriter(), include_cached

    def release_rows(self, features: Iterable[Feature]) -> None:
        """Free the resident rows of `features`."""
        if self._resident:
            self._resident.release_arrays(features)

    def flush(self) -> None:
        """Block until all rows are checked and on disk, and raise any error of that."""
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        """Free all resident rows, and finish the pending writes without raising their errors."""
        writer, self._writer, self._resident = self._writer, None, None
        if writer:
            writer.close()

    def has_row(self, feature: Feature, digest: str) -> bool:
        """Return whether the image's row of `feature` is stored."""
        is_resident = self._resident is not None and self._resident.has_row(feature, digest)
        return is_resident or digest in self.caches[feature]

    def add_rows(
        self, source_name: str, digests: Sequence[str], outputs: Mapping[Feature, Tensor]
    ) -> dict[Feature, Tensor]:
        """Store a source's (len(digests), width) outputs, unless they are not finite.

        Returns:
            The outputs on the CPU. They are valid after `flush`.
        """
        is_cuda = self._device.type == "cuda"
        sums = [values.sum() for values in outputs.values() if values.is_floating_point()]
        # Non-blocking copies from a GPU go to pinned memory.
        sums = [total.to("cpu", non_blocking=is_cuda) for total in sums]
        copies = {key: values.to("cpu", non_blocking=is_cuda) for key, values in outputs.items()}
        copy_event = torch.cuda.Event(blocking=True) if is_cuda else None
        if copy_event:
            copy_event.record(torch.cuda.current_stream(self._device))

        def write_rows() -> None:
            if copy_event:
                copy_event.synchronize()
            if not all(total.isfinite() for total in sums):
                raise InputError(
                    f"'{source_name}' gives NaN or infinite features. Check its weights."
                )
            for feature, values in copies.items():
                self.caches[feature].write(digests, values)

        if self._writer and self._resident:
            # Submitted first, so that a `flush` covers every row that is resident.
            self._writer.submit(write_rows, sum(values.nbytes for values in copies.values()))
            for feature, values in outputs.items():
                self._resident.add_rows(feature, digests, values)
        else:
            write_rows()
        return copies

    def read_into(self, feature: Feature, digests: Sequence[str], out: Tensor) -> list[int]:
        """Fill the (len(digests), width) tensor `out`, and return the rows that are not stored."""
        resident, missing_rows = self._resident, set(range(len(digests)))
        for rows, values in resident.read(feature, digests) if resident else ():
            assign_rows(out, rows, values)
            missing_rows.difference_update(rows)
        self.flush()  # The resident rows may be unchecked, and the others unwritten.
        disk_rows = sorted(missing_rows)
        disk_digests = [digests[row] for row in disk_rows]
        for indices, values in self.caches[feature].read(disk_digests, out.shape[1]):
            rows = [disk_rows[index] for index in indices]
            assign_rows(out, rows, values)
            missing_rows.difference_update(rows)
            if resident and self._keeps_cached_rows:
                resident.add_rows(feature, [digests[row] for row in rows], values)
        return sorted(missing_rows)
