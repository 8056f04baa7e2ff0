import pytest

from helpers.servers import quick_retries


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    quick_retries(monkeypatch)
