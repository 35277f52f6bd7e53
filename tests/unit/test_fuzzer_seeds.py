"""The inputs from which scripts/fuzz starts pass its checks."""

import importlib

import pytest


@pytest.mark.parametrize("name", ["traces", "rules", "lines"])
def test_the_fuzzers_seeds_pass(name):
    parser = importlib.import_module(f"fuzzing.{name}")
    seeds = parser.seeds()
    assert seeds
    for seed in seeds:
        parser.check(seed)
