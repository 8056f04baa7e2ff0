"""A pytest plugin that replaces the `debugging` plugin, whose import of pdb is slow."""


def pytest_addoption(parser):
    """Add the options that pytest's support for unittest reads."""
    parser.addoption("--pdb", dest="usepdb", action="store_true")
    parser.addoption("--trace", action="store_true")
