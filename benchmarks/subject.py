"""`fmri/ridge` on a simulated subject of NSD's size, as a process, from PNG files to a saved run.

    python -m benchmarks.subject [PART ...] [--data DIRECTORY] [--cache DIRECTORY]

cold, warm: time, peak memory, mean r and GPU utilization, with an empty and a filled cache.
peer: the same for `benchmarks.peer`. It runs by default only on a GPU.
small-gpu: a cold fit within 12 GB of GPU memory. It needs a GPU.
host: CPU time by category and feature cache reads of a single-threaded fit on the CPU.
ranks: `host`, and the fraction of its work that two single-threaded ranks do not share.
"""

import argparse
import json
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
import yaml
from safetensors.torch import save_model

from benchmarks.peer import load_network
from benchmarks.processes import Cost, time_cli_process, time_process
from benchmarks.timing import (
    DEVICE,
    USE_RANDOM_WEIGHTS,
    create_scratch_directory,
    print_header,
    print_row,
    record_gpu_utilization,
    write_config,
)
from benchmarks.whole_job import write_subject

GPU_PARTS = ("peer", "small-gpu")
PARTS = ("cold", "warm", *GPU_PARTS, "host", "ranks")
SMALL_GPU_GB = 12
# Categories of `cpu_profile`: those that the goal for host time excludes, and the rest that a GPU
# would run.
EXCLUDED_CATEGORIES = ("decoding", "networks", "products")
OPERATOR_CATEGORIES = ("factorizations", "other operators")


def write_ridge_config(directory: Path) -> Path:
    """Write `fmri/ridge`. Random weights are files, since a run would store `untrained` ones."""
    path = write_config("fmri/ridge", directory)
    if USE_RANDOM_WEIGHTS:
        config = yaml.safe_load(path.read_text())
        torch.manual_seed(0)
        for index, backbone in enumerate(config["model"]["init_args"]["backbones"]):
            backbone["weights"] = str(directory / f"{index}.safetensors")
            save_model(load_network(backbone["name"], "untrained")[0], backbone["weights"])
        path.write_text(yaml.safe_dump(config))
    return path


@dataclass
class SubjectBenchmark:
    """The measurements, which share a config, a data directory and a scratch directory."""

    config: Path
    root: Path
    directory: Path

    def get_fit_args(self, name: str) -> list[object]:
        """Return the command line of a fit into the run directory `name`."""
        return [
            "fit",
            "-c",
            self.config,
            "--data.root",
            self.root,
            "--run_dir",
            self.directory / name,
        ]

    def measure_run(self, name: str, label: str, run: Callable[[], Cost]) -> Cost:
        """Call `run`, which writes the run directory `name`, and print a row."""
        with record_gpu_utilization() as utilization:
            cost = run()
        mean_r = self.read_json(f"{name}/metrics.json")["mean_r"]
        print_row([label, cost, f"{mean_r:.4f}", utilization])
        return cost

    def measure_fit(self, name: str, cache: Path) -> Cost:
        """Print a row for a fit with the feature cache `cache`."""
        with use_cache(cache):
            run = partial(time_cli_process, *self.get_fit_args(name))
            return self.measure_run(name, f"Ventralis, {name} cache", run)

    def measure_peer(self, cold_cost: Cost) -> None:
        """Print a row for the reference script, on the folds of the cold fit."""
        paths = self.config, self.root, self.directory / "cold/heldout.h5", self.directory / "peer"
        cost = self.measure_run(
            "peer", "Peer", partial(time_process, "-m", "benchmarks.peer", *paths)
        )
        features_s = self.read_json("peer/metrics.json")["features_s"]
        ratio = f"{cost.time_s / cold_cost.time_s:.1f}x the cold fit; features {features_s:.1f} s"
        print_row(["", ratio, "", ""])

    def measure_small_gpu(self) -> None:
        """Print a row for a cold fit within `SMALL_GPU_GB`."""
        launcher = "-m", "benchmarks.gpu_memory", SMALL_GPU_GB, self.directory / "peak.json"
        with create_scratch_directory():
            run = partial(time_process, *launcher, *self.get_fit_args("small_gpu"))
            self.measure_run("small_gpu", f"Ventralis, cold cache, {SMALL_GPU_GB} GB GPU", run)
        print_row(["", f"{self.read_json('peak.json') / 1e9:.1f} GB allocated on the GPU", "", ""])

    def profile_ranks(self, rank_count: int, cache: Path | None) -> list[dict[str, Any]]:
        """Return each rank's profile of a single-threaded fit on the CPU, cold without `cache`."""
        launcher, flags = ["-m", "benchmarks.cpu_profile", self.directory], []
        if rank_count > 1:
            rendezvous = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={rank_count}"
            launcher = ["-m", "torch.distributed.run", *rendezvous, *launcher]
            flags = [f"--trainer.devices={rank_count}", "--trainer.strategy=ddp"]
        threads = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS")}
        with (
            create_scratch_directory() as empty_directory,
            use_cache(cache := cache or empty_directory),
            patch.dict(os.environ, threads, CUDA_VISIBLE_DEVICES=""),
        ):
            time_process(*launcher, *self.get_fit_args(f"ranks_{rank_count}"), *flags)
            size = sum(path.stat().st_size for path in cache.glob("features/**/*.*"))
        shutil.rmtree(self.directory / f"ranks_{rank_count}")
        return [
            self.read_json(f"{rank}.json") | {"cache_bytes": size} for rank in range(rank_count)
        ]

    def read_json(self, name: str) -> Any:
        """Return the content of a file in the scratch directory."""
        return json.loads((self.directory / name).read_text())


def use_cache(cache: Path) -> AbstractContextManager[Any]:
    return patch.dict(os.environ, VENTRALIS_CACHE=str(cache))


def print_profiles(profiles: dict[str, dict[str, Any]]) -> None:
    """Print a column per profile: the categories, and the totals that the goals refer to."""
    times_s = pd.DataFrame({name: item["times_s"] for name, item in profiles.items()}).fillna(0)
    outside_s = times_s.drop(list(EXCLUDED_CATEGORIES), errors="ignore")
    totals_s = {
        "Total": times_s.sum(),
        "Outside decoding, networks and products": outside_s.sum(),
        "Outside these and all tensor operators": outside_s.drop(list(OPERATOR_CATEGORIES)).sum(),
    }
    print()
    print_header(["CPU time", *profiles])
    for label, row in (*times_s.iterrows(), *totals_s.items()):
        print_row([label, *(f"{time_s:.1f} s" for time_s in row)])
    reads = (item["read_bytes"] / item["cache_bytes"] for item in profiles.values())
    print_row(["Bytes read from the feature cache, over its size", *(f"{n:.2f}" for n in reads)])


def compute_unshared_fraction(single_s: float, ranks_s: list[float]) -> float:
    """Solve Amdahl's law, `max(ranks_s) = unshared + (single_s - unshared) / len(ranks_s)`.

    Repeated work, work of rank 0 alone, transfers and load imbalance all count as unshared.
    """
    return (len(ranks_s) * max(ranks_s) - single_s) / (len(ranks_s) - 1) / single_s


def measure_cpu_time(benchmark: SubjectBenchmark, cache: Path | None, with_ranks: bool) -> None:
    (single,) = benchmark.profile_ranks(1, cache)
    profiles = {f"One process, {'warm' if cache else 'cold'} cache": single}
    ranks = benchmark.profile_ranks(2, cache) if with_ranks else []
    print_profiles(profiles | {f"Rank {rank} of 2": item for rank, item in enumerate(ranks)})
    if ranks:
        single_s, *ranks_s = (sum(item["times_s"].values()) for item in (single, *ranks))
        fraction = compute_unshared_fraction(single_s, ranks_s)
        print(f"\nWork that ranks do not share: {fraction:.1%}, or {fraction * single_s:.1f} s")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--images", type=int, default=9841)
    parser.add_argument("--targets", type=int, default=39_548)
    parser.add_argument("--data", type=Path, help="a table layout, simulated if it does not exist")
    parser.add_argument("--cache", type=Path, help="a filled cache, for warm, host and ranks")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"Unknown part '{min(unknown)}'. The parts are {', '.join(PARTS)}.")
    default_parts = [part for part in PARTS if DEVICE.type == "cuda" or part not in GPU_PARTS]
    options.parts = set(options.parts or default_parts)
    return options


def main() -> None:
    options = parse_options()
    with create_scratch_directory() as directory:
        parts, root = options.parts, options.data or directory / "data"
        if not root.exists():
            write_subject(root, options.targets, options.images, ".png")
        benchmark = SubjectBenchmark(write_ridge_config(directory), root, directory)
        if parts - {"host", "ranks"}:
            print_header(["Process", "Time and peak host memory", "Mean r", "GPU utilization"])
        if parts & {"cold", "peer"} or ("warm" in parts and not options.cache):
            cold_cost = benchmark.measure_fit("cold", directory / "cache")
        if "warm" in parts:
            benchmark.measure_fit("warm", options.cache or directory / "cache")
        if "peer" in parts:
            benchmark.measure_peer(cold_cost)
        if "small-gpu" in parts:
            benchmark.measure_small_gpu()
        if parts & {"host", "ranks"}:
            measure_cpu_time(benchmark, options.cache, "ranks" in parts)


if __name__ == "__main__":
    main()
