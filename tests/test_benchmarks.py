"""The benchmarks' profiler, which depends on the names of internal functions."""

import json
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY, build_fit_args, write_data


@pytest.mark.cpu_only
@pytest.mark.subprocess
@pytest.mark.usefixtures("empty_cache")
def test_the_profile_shows_that_features_are_read_at_most_once(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    write_data(root := tmp_path / "data", n_images=60)

    def profile_fit(name):
        args = build_fit_args(root, tmp_path / name, "--report=false")
        command = [sys.executable, "-m", "benchmarks.cpu_profile", tmp_path, *args]
        subprocess.run(command, cwd=REPOSITORY, check=True, timeout=300)
        return json.loads((tmp_path / "0.json").read_text())

    cold, warm = profile_fit("cold"), profile_fit("warm")
    feature_bytes = 60 * (3 * 2 * 2 + 3 * 8 * 8) * 4
    # The cache also holds each image's digest, which is much smaller than its features.
    assert cold["read_bytes"] < 0.2 * feature_bytes
    assert feature_bytes <= warm["read_bytes"] < 1.2 * feature_bytes
    categories = {"decoding", "networks", "loading networks", "products", "factorizations", "other"}
    assert all(cold["times_s"][category] > 0 for category in categories)
    assert "networks" not in warm["times_s"]
