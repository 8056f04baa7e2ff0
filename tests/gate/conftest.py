import os

import pytest

from helpers.cases import ROOT
from helpers.repos import Repo, render_config


@pytest.fixture(autouse=True)
def isolate_home(tmp_path, monkeypatch):
    """No command reads the user's git settings, or writes to their cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)


@pytest.fixture(scope="module", autouse=True)
def add_site_directory():
    """Its modules shorten the start of Python and pytest, also in module-scoped fixtures."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/gate/site"))
        yield


@pytest.fixture
def create_repo(tmp_path):
    """A repository whose base has these files and settings, with `app.py` edited since."""

    def create(files=None, *, edit=True, **settings):
        base = {"evalkit.toml": render_config(**settings), "app.py": "x = 1\n", **(files or {})}
        repo = Repo.create(tmp_path / "repo", {k: v for k, v in base.items() if v is not None})
        return repo.write({"app.py": "x = 2\n"} if edit else {})

    return create
