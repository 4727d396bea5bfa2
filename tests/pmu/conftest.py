import pytest

from tests.pmu.kernel import Kernel


@pytest.fixture
def kernel(monkeypatch):
    return Kernel(monkeypatch)
