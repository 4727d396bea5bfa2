"""Most benchmarks are too slow to run here, but each must at least load."""

import importlib
import pkgutil

import pytest

import benchmarks

MODULES = [each.name for each in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]


@pytest.mark.parametrize("name", MODULES)
def test_it_imports(name):
    assert importlib.import_module(name).__name__ == name
