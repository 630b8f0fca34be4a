"""Finds image files, and validates files and PIL images as stimuli."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from datamodules.errors import InputError, format_exception, format_truncated_list
from datamodules.images import InMemoryStimulus, Stimulus
from datamodules.io.decoding import bit_depth, convert_to_srgb, encode_high_bit_depth
from datamodules.io.image_inspection import RARE_SUFFIXES, InspectedFile, check_header, inspect_file
from datamodules.io.image_records import ImageRecord, ImageRecordCache
from datamodules.io.tables import normalize_text
from datamodules.limits import MAX_IMAGE_PIXELS
from datamodules.pixel_store import PixelStore
from datamodules.workers import map_on_all_cores

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# Thumbnail directories of zip files and network drives
_IGNORED_DIRECTORIES = ("__MACOSX", "@eaDir")
_RECORDS_PER_WRITE = 256
# One thread fills new memory more slowly than 16 cores decode.
_COPY_THREAD_COUNT, _MIN_THREADED_COPY_BYTES = 4, 2**17
# Under torchrun and SLURM
_RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"))
Source = TypeVar("Source")
Result = TypeVar("Result")


def find_images(directory: Path) -> dict[str, Path]:
    """List the image files below `directory` by sorted relative name, except hidden ones."""
    if not directory.is_dir():
        raise InputError(f"The image directory {directory} does not exist.")
    paths: dict[str, Path] = {}
    for relative_name, path in _iterate_image_paths(directory, "", frozenset()):
        name = normalize_text(relative_name)
        if (printable_name := name.encode(errors="replace").decode()) != name:
            raise InputError(f"The name {printable_name} in {directory} is not UTF-8. Rename it.")
        if paths.setdefault(name, path) != path:
            raise InputError(f"Two images in {directory} have the name {name}. Rename one.")
    if not paths:
        raise InputError(f"{directory} contains no images ({', '.join(IMAGE_SUFFIXES)}).")
    return dict(sorted(paths.items()))


def open_stimuli(paths: Mapping[str, Path], public_names: bool = False) -> list[Stimulus]:
    """Hash and validate image files by name, so that a corrupt one fails before any long work."""
    return open_images(list(paths), list(paths.values()), public_names)


def open_images(
    names: Sequence[str], sources: Sequence[Any], public_names: bool = False
) -> list[Stimulus]:
    """Open paths, PIL images, pixel arrays or stimuli. One error reports all invalid ones.

    Each file is read and hashed. One that the cache has no record of is also decoded, which
    validates it, gives its `pixel_digest`, and leaves its pixels in the `store`.
    """
    results: dict[int, _OpenedImage | str] = {}
    arrays, files = {}, {}
    for index, (name, source) in enumerate(zip(names, sources, strict=True)):
        if isinstance(source, Stimulus):
            results[index] = _OpenedImage(source)
        elif isinstance(source, Image.Image):  # It may be listed twice, so no threads load it.
            results[index] = _try_open(partial(_open_pil_image, name), source, f"image {name}")
        elif isinstance(source, np.ndarray):
            arrays[index] = name, source
        else:
            files[index] = name, source if isinstance(source, Path) else Path(source)
    items = list(arrays.values())
    opened = map_on_all_cores(lambda item: _open_array(*item), items, allow_processes=False)
    results.update(zip(arrays, opened, strict=True))
    if files:
        results.update(zip(files, _open_files(list(files.values()), public_names), strict=True))
    return _check_results([results[index] for index in range(len(results))])


def check_image_file(path: Path) -> None:
    """Raise `InputError` if `open_images` would reject the file, without using the cache."""
    file = _try_open(partial(inspect_file, needs_pixels=False), path, str(path))
    if isinstance(file, str):
        _check_results([file])
    else:
        _check_results([_OpenedImage(Stimulus(path.name, path, file.digest), file.record)])


class _OpenedImage(NamedTuple):
    stimulus: Stimulus
    record: ImageRecord | None = None


def _check_results(results: Sequence[_OpenedImage | str]) -> list[Stimulus]:
    """Return the stimuli, or raise one `InputError` that lists all problems."""
    images = [result for result in results if not isinstance(result, str)]
    problems = [result for result in results if isinstance(result, str)]
    # A minority of dark 16-bit images among bright ones is accepted as dark.
    peaks = [
        (stimulus, record.ambiguous_peak)
        for stimulus, record in images
        if record and record.is_high_bit_depth
    ]
    is_minority = 2 * sum(peak > 0 for _, peak in peaks) <= len(peaks)
    problems += [
        f"{stimulus.path if stimulus.path.name else 'image ' + stimulus.name} (it has 16 bits but "
        f"no value above {peak}, so it is either nearly black or has a lower bit depth; save it "
        "with 8 bits, or declare its bit depth in PNG's sBIT chunk)"
        for stimulus, peak in peaks
        if peak and (not is_minority or bit_depth.is_sensor_limit(peak))
    ]
    if problems:
        raise InputError(
            f"Cannot read {len(problems)} of {len(results)} images: "
            f"{format_truncated_list(problems)}. Replace or remove them."
        )
    return [image.stimulus for image in images]


def _iterate_image_paths(
    directory: Path, prefix: str, ancestors: frozenset[Path]
) -> Iterator[tuple[str, Path]]:
    """Yield relative names and paths, following symbolic links except those to `ancestors`."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for entry in list(os.scandir(directory)):
        name = entry.name
        if name.startswith(".") or name in _IGNORED_DIRECTORIES:
            continue
        # `DirEntry.is_dir` needs no system call, but raises for a circular link.
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
            subdirectory = directory / name
            yield from _iterate_image_paths(
                subdirectory, f"{prefix}{name}/", ancestors | {resolved}
            )
        elif name.lower().endswith(IMAGE_SUFFIXES + RARE_SUFFIXES):
            yield prefix + name, directory / name


def _open_files(items: Sequence[tuple[str, Path]], public_names: bool) -> list[_OpenedImage | str]:
    """Open (name, path) pairs.

    Ranks that start together begin at different files, and then find the records of the others.
    """
    start, store = int(len(items) * _get_rank_fraction()) % len(items), PixelStore()
    order = [*range(start, len(items)), *range(start)]
    files = _inspect_files([items[index][1] for index in order], store)
    results: list[_OpenedImage | str] = [""] * len(items)
    for index, file in zip(order, files, strict=True):
        if isinstance(file, str):
            results[index] = file
            continue
        name, path = items[index]
        stimulus = Stimulus(
            name, path, file.digest, public_names, is_jpeg=file.is_jpeg, store=store
        )
        if file.record:
            vars(stimulus)["pixel_digest"] = file.record.pixel_digest
        results[index] = _OpenedImage(stimulus, file.record)
    return results


def _inspect_files(
    paths: Sequence[Path], store: PixelStore, reads_cache: bool = True
) -> list[InspectedFile | str]:
    """Inspect files on all cores. New pixels go to `store`, and new records to the cache."""
    cache, new_records, cached_files = ImageRecordCache(), {}, {}
    inspect = partial(inspect_file, cached_digests=cache if reads_cache else ())
    files: list[InspectedFile | str] = []
    with ThreadPoolExecutor(_COPY_THREAD_COUNT, "store") as copy_pool:
        for file in map_on_all_cores(lambda path: _try_open(inspect, path, str(path)), paths):
            if not isinstance(file, str):
                if file.pixels is not None and file.pixels.size >= _MIN_THREADED_COPY_BYTES:
                    copy_pool.submit(store.add_pixels, file.digest, file.pixels)
                elif file.pixels is not None:
                    store.add_pixels(file.digest, file.pixels)
                if file.record:
                    new_records[file.digest] = file.record
                if file.is_cached:
                    cached_files[len(files)] = file
                file = file._replace(pixels=None)
            files.append(file)
            if len(new_records) == _RECORDS_PER_WRITE or len(files) == len(paths):
                cache.write_records(new_records)
                new_records = {}
    records = cache.read_records([file.digest for file in cached_files.values()])
    for index, file in cached_files.items():
        files[index] = file._replace(record=records.get(file.digest))
    # These records are corrupt, or were deleted meanwhile.
    if indices := [index for index, file in cached_files.items() if file.digest not in records]:
        retried = _inspect_files([paths[index] for index in indices], store, reads_cache=False)
        for index, file in zip(indices, retried, strict=True):
            files[index] = file
    return files


def _get_rank_fraction() -> float:
    """Return rank / world size, from the launcher's variables: no process group exists yet."""
    for rank, world_size in _RANK_VARIABLES:
        if rank in os.environ and world_size in os.environ:
            return int(os.environ[rank]) / int(os.environ[world_size])
    return 0


def _try_open(open_source: Callable[[Source], Result], source: Source, label: str) -> Result | str:
    """Return `open_source(source)`, or `label` with the reason why `source` is invalid."""
    try:
        return open_source(source)
    except Image.DecompressionBombError:
        problem = f"over the limit of {MAX_IMAGE_PIXELS:,} pixels"
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        problem = format_exception(error)
    return f"{label} ({problem})"


def _open_array(name: str, pixels: NDArray[np.uint8]) -> _OpenedImage:
    # The digest must stay valid, so copy unless the array is read-only (a memory map, say).
    pixels = pixels.copy() if pixels.flags.writeable else pixels
    return _OpenedImage(InMemoryStimulus.from_pixels(name, pixels))


def _open_pil_image(name: str, image: Image.Image) -> _OpenedImage:
    check_header(image)
    if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
        raise ValueError("its file was closed before it was loaded; call load() or pass the path")
    profile, peak = image.info.get("icc_profile"), None
    if content := encode_high_bit_depth(image):
        samples = bit_depth.read_high_bit_depth_image(content)
        image, peak = samples.to_image(), samples.find_ambiguous_peak()
    pixels = np.asarray(convert_to_srgb(ImageOps.exif_transpose(image), profile))
    stimulus = InMemoryStimulus.from_pixels(name, pixels)
    return _OpenedImage(stimulus, ImageRecord(stimulus.digest, bool(content), peak or 0))
