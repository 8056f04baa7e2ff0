import gc
import importlib
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

_AMBIENT = ("OPENAI_", "ANTHROPIC_", "AZURE_", "GITHUB_", "HF_", "EVALKIT_BASE_URL")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection loads three agent frameworks, which every full garbage collection would scan."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Run mypy first. As the last test, it would leave the other workers idle."""
    items.sort(key=lambda item: item.path.name != "test_typing.py")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test works in an empty folder, with no provider's key, address or proxy set."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(_AMBIENT) or name.upper().endswith(("_PROXY", "_API_KEY")):
            monkeypatch.delenv(name)


@pytest.fixture
def forget_user_modules(tmp_path):
    """A function that unloads what was imported from the test's folder or the working one."""
    before = set(sys.modules)

    def forget():
        places = (str(tmp_path), str(Path.cwd()))
        loaded = {name: vars(sys.modules[name]) for name in set(sys.modules) - before}
        for name, place in [
            (name, module.get("__file__") or next(iter(module.get("__path__", ())), ""))
            for name, module in loaded.items()
        ]:
            if place.startswith(places):
                del sys.modules[name]
        importlib.invalidate_caches()

    yield forget
    forget()


@pytest.fixture
def cli(capsys, monkeypatch, forget_user_modules):
    """Run the command line in this process, which is quicker than `helpers.cases.run_evalkit`.

    Returns (exit code, output). The user's modules are forgotten after each call.
    """
    from evalkit.cli.app import main

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["evalkit", *map(str, args)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        with pytest.raises(SystemExit) as stopped:
            main()
        forget_user_modules()
        output = capsys.readouterr()
        return stopped.value.code or 0, output.out + output.err

    return call


@pytest.fixture(scope="session")
def corpus():
    if "EVALKIT_CORPUS" not in os.environ:
        pytest.fail("Set EVALKIT_CORPUS to the folder that holds the public data sets.")
    return Path(os.environ["EVALKIT_CORPUS"])
