import pytest

from helpers.servers import shorten_retries


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    shorten_retries(monkeypatch)
