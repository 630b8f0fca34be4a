"""The memory budget."""

import pytest
import torch

from numerics import memory

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _set_memory_limit(monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 8000)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 1200),
        ({"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "8"}, 600),
        ({"VENTRALIS_MEMORY_FRACTION": ".5"}, 4000),
        ({"VENTRALIS_MEMORY_FRACTION": "0"}, 0),
    ],
)
def test_budget_is_a_fraction_of_the_process_share(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert memory.get_memory_budget(CPU) == expected


def test_spawned_ranks_divide_the_budget(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 4)
    assert memory.get_memory_budget(CPU) == 300


@pytest.mark.parametrize("text", ["15", "15%", "-0.1", "0,1"])
def test_invalid_fraction_is_named(text, monkeypatch):
    monkeypatch.setenv("VENTRALIS_MEMORY_FRACTION", text)
    with pytest.raises(ValueError, match=f"VENTRALIS_MEMORY_FRACTION is '{text}'"):
        memory.get_memory_budget(CPU)
