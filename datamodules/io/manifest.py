"""The manifest of the files that Ventralis wrote into a run directory."""

import hashlib
import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from datamodules.errors import InputError

MANIFEST_FILE_NAME = ".ventralis-manifest"
# Other subdirectories may hold unrelated Ventralis output, such as the cache or simulated data.
_RECORDED_SUBDIRECTORIES = ("figures", "brain", "features")
# Appending is not atomic on Windows or NFS, and a run's files are written concurrently.
_APPEND_LOCK = threading.Lock()
# Large reads rarely wait for the GIL.
_READ_BYTES = 2**21


class Manifest:
    """A run directory's log of written files: a JSON line of relative path and SHA-256 each.

    A file is owned only while its content matches, so an edited file is never replaced.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self.path = directory, directory / MANIFEST_FILE_NAME

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """Return the manifest that covers the file `path`, or None."""
        candidates = [cls(path.parent)]
        if path.parent.name in _RECORDED_SUBDIRECTORIES:
            candidates.append(cls(path.parent.parent))
        return next((manifest for manifest in candidates if manifest.path.is_file()), None)

    def reset(self, paths: Iterable[Path] = ()) -> None:
        """Create or replace the manifest, so that it owns exactly the existing files `paths`."""
        temporary_path = self.path.with_name(f"{MANIFEST_FILE_NAME}.new")
        entries = (self._format_entry(path, _hash_file(path)) for path in paths)
        temporary_path.write_text("".join(entries))
        temporary_path.replace(self.path)

    def iter_owned_files(self) -> Iterator[Path]:
        """Yield the recorded files that exist unchanged."""
        for name, digests in self._read_entries().items():
            if _has_digest(self.directory / name, digests):
                yield self.directory / name

    def record(self, moves: Mapping[Path, Path]) -> None:
        """Record each source before its rename; raise `InputError` if it replaces a user's file."""
        entries, lines = self._read_entries(), []
        for source, destination in moves.items():
            digest, recorded = _hash_file(source), entries.get(self._get_name(destination), set())
            if os.path.lexists(destination) and not _has_digest(destination, recorded | {digest}):
                raise InputError(
                    f"{destination} was not written by Ventralis or was edited since, so it is not "
                    "replaced. Move or rename it."
                )
            if digest not in recorded:
                lines.append(self._format_entry(destination, digest))
        with _APPEND_LOCK, self.path.open("a") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file)

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self.directory).as_posix()

    def _format_entry(self, path: Path, digest: str) -> str:
        # The leading newline terminates an entry that a full disk truncated.
        return f"\n{json.dumps([self._get_name(path), digest])}"

    def _read_entries(self) -> dict[str, set[str]]:
        entries: dict[str, set[str]] = {}
        for line in self.path.read_text(errors="replace").splitlines():
            with suppress(ValueError, TypeError):
                name, digest = json.loads(line)
                if not Path(name).anchor and ".." not in Path(name).parts:
                    entries.setdefault(name, set()).add(digest)
        return entries


def _hash_file(path: Path) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(_READ_BYTES))
    with path.open("rb") as file:
        while byte_count := file.readinto(buffer):
            digest.update(buffer[:byte_count])
    return digest.hexdigest()


def _has_digest(path: Path, digests: set[str]) -> bool:
    return path.is_file() and not path.is_symlink() and _hash_file(path) in digests
