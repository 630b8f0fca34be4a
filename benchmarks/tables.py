"""Peak added memory and time of reading simulated 45 MB tables, beside `pandas.read_csv`.

    python -m benchmarks.tables [KIND ...]

"Load" is a DataModule's whole `load`, with its checks and the means per image. Each measurement
runs in a forked process, after the same call on a small table has loaded the code. Linux only.
"""

import multiprocessing
import re
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.timing import Result, create_scratch_directory, print_header, print_row
from datamodules import MeaningDataModule, ResponseDataModule
from datamodules.io.tables import read_table

TABLE_BYTES, WARMUP_BYTES = 45_000_000, 400_000
SCENE_COUNT, SCENE_SIZE_PX = 20, 200
# Positions repeat after this many rows.
DISTINCT_ROW_COUNT = 10_007


def write_images(root: Path, count: int, size_px: int = 8) -> list[str]:
    (root / "images").mkdir(parents=True)
    names = [f"image{index:04d}.png" for index in range(count)]
    for index, name in enumerate(names):
        pixels = np.random.default_rng(index).integers(0, 256, (size_px, size_px, 3), np.uint8)
        Image.fromarray(pixels).save(root / "images" / name)
    return names


def write_matrix(
    root: Path, name: str, byte_count: int, spec: str, repeat_count: int = 1, scale: float = 1
) -> Path:
    """Write 600 rows per repeat, of as many numbers in the format `spec` as fill `byte_count`."""
    names, rng = write_images(root, 600) * repeat_count, np.random.default_rng(0)
    values = rng.poisson(scale, 2**18) if spec == "d" else rng.standard_normal(2**18)
    texts = np.array([format(value, spec) for value in values.tolist()], object)
    width = int(byte_count / len(names) / (np.mean(list(map(len, texts))) + 1))
    (path := root / name).parent.mkdir(exist_ok=True)
    with path.open("w") as file:
        print("image", *(f"v{index}" for index in range(width)), sep=",", file=file)
        for image in names:
            print(image, ",".join(rng.choice(texts, width).tolist()), sep=",", file=file)
    if name != "responses.csv":
        pd.DataFrame({"image": names, "V1": rng.random(len(names))}).to_csv(root / "responses.csv")
    return path


def write_rows(
    path: Path, header: str, format_row: Callable[[int], str], byte_count: int, encoding: str
) -> int:
    """Write rows until the file has `byte_count` bytes, and return their number."""
    row_count = 0
    with path.open("w", encoding=encoding) as file:
        print(header, file=file)
        while file.tell() < byte_count:
            print("\n".join(map(format_row, range(row_count, row_count + 1000))), file=file)
            row_count += 1000
    return row_count


def write_trials(root: Path, byte_count: int) -> Path:
    names = write_images(root, 599)

    def format_row(row: int) -> str:
        return f"{names[row % 599]},s{row // 1000 % 4},{row // 40_000},{row},{row * 0.25:.3f},go"

    header, path = "image,subject,session,trial,onset,condition", root / "trials.csv"
    row_count = write_rows(path, header, format_row, byte_count, "utf-8")
    np.save(root / "responses.npy", np.random.default_rng(0).random((row_count, 2), np.float32))
    return path


def write_scene_table(
    root: Path, name: str, byte_count: int, header: str, template: str, encoding: str = "utf-8"
) -> Path:
    """Write rows of `template`, which has the fields that `format_row` fills."""
    names, rng = write_images(root, SCENE_COUNT, SCENE_SIZE_PX), np.random.default_rng(0)
    positions = rng.uniform(1, SCENE_SIZE_PX - 1, (DISTINCT_ROW_COUNT, 2)).tolist()

    def format_row(row: int) -> str:
        (x, y), scene = positions[row % DISTINCT_ROW_COUNT], names[row // 10 % SCENE_COUNT]
        grid = {"grid_x": int(x) // 10 * 10, "grid_y": int(y) // 10 * 10}
        return template.format(row=row, scene=scene, x=x, y=y, rating=row % 6 + 1, **grid)

    write_rows(root / name, header, format_row, byte_count, encoding)
    return root / name


@dataclass(frozen=True)
class Kind:
    """A kind of table, whose `write` takes a data directory and `byte_count`."""

    write: Callable[..., Path]
    key: str = "image"
    separator: str = ","
    encoding: str = "utf-8"

    def load(self, root: Path) -> None:
        """Load the data directory with the DataModule that reads this kind."""
        data = ResponseDataModule(root) if self.key == "image" else MeaningDataModule(root)
        data.load("fit" if self.key == "image" else "study")


write_responses = partial(write_matrix, name="responses.csv")
write_features = partial(write_matrix, name="features/band.csv")
write_report = partial(
    write_scene_table,
    name="fixations.xls",
    header="RECORDING_SESSION_LABEL\tCURRENT_FIX_START\tCURRENT_FIX_X\tCURRENT_FIX_Y\tRT\tpicture",
    template="p{rating}\t{row}\t{x:.2f}\t{y:.2f}\t.\t{scene}",
)
write_ratings = partial(
    write_scene_table,
    name="ratings.csv",
    header="scene,x,y,diameter,rating",
    template="{scene},{grid_x},{grid_y},20,{rating}",
)
KINDS = {
    "responses, 17 digits": Kind(partial(write_responses, spec=".17g")),
    "responses, 6 decimals": Kind(partial(write_responses, spec=".6f")),
    "responses, 2 decimals": Kind(partial(write_responses, spec=".2f")),
    "responses, counts, 5 repeats": Kind(partial(write_responses, spec="d", repeat_count=5)),
    "features, 3 decimals": Kind(partial(write_features, spec=".3f")),
    "features, counts": Kind(partial(write_features, spec="d", scale=0.1)),
    "trials": Kind(write_trials),
    "fixation report": Kind(write_report, "current_fix_x", "\t"),
    "fixation report, UTF-16": Kind(
        partial(write_report, encoding="utf-16"), "current_fix_x", "\t", "utf-16"
    ),
    "ratings": Kind(write_ratings, "scene"),
}


def get_status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_call(function: Callable[[Path], object], warmup: Path, path: Path) -> tuple[int, float]:
    """Return the peak added resident bytes and the CPU seconds of `function(path)`."""
    function(warmup)
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    start_bytes, start_s = get_status_bytes("VmRSS"), time.process_time()
    function(path)
    return get_status_bytes("VmHWM") - start_bytes, time.process_time() - start_s


def run_forked(function: Callable[..., Result], *args: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def measure_kind(name: str, readers: Iterable[str]) -> tuple[int, list[tuple[int, float]]]:
    """Return the table's bytes, and the result of `measure_call` for each of `readers`."""
    kind = KINDS[name]
    functions = {
        "read_table": partial(read_table, key=kind.key),
        "read_csv": partial(pd.read_csv, sep=kind.separator, encoding=kind.encoding),
        "load": kind.load,
    }
    with create_scratch_directory() as directory:
        roots = directory / "small", directory / "large"
        # Memory that this process had freed would hide the allocations of its children.
        paths = [
            run_forked(partial(kind.write, root, byte_count=byte_count))
            for root, byte_count in zip(roots, (WARMUP_BYTES, TABLE_BYTES), strict=True)
        ]
        results = [
            run_forked(measure_call, functions[reader], *(roots if reader == "load" else paths))
            for reader in readers
        ]
        return paths[1].stat().st_size, results


def main(names: Iterable[str] = KINDS) -> None:
    print_header(["Table", "Size", "`read_table`", "Load", "`pandas.read_csv`"])
    for name in names:
        size, results = measure_kind(name, ("read_table", "load", "read_csv"))
        cells = [
            f"{peak / 1e6:.0f} MB, {peak / size:.1f}x, {cpu_s:.1f} s" for peak, cpu_s in results
        ]
        print_row([name, f"{size / 1e6:.0f} MB", *cells])


if __name__ == "__main__":
    main(sys.argv[1:] or KINDS)
