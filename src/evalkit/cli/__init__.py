"""The command line."""

DEFAULT_BASELINE = "last-passed"
"""The value of a bare `--baseline`."""
