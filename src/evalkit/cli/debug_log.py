"""The debug log that `--verbose` enables."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from evalkit.cli.output import print_stderr
from evalkit.core.scope import get_secrets


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(get_secrets().redact(f"{record.name}: {record.getMessage()}"))


@contextmanager
def enable_logging() -> Iterator[None]:
    """Write the records of the `evalkit` logger to standard error, with secrets redacted."""
    logger, handler = logging.getLogger("evalkit"), _StderrHandler()
    previous_level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
