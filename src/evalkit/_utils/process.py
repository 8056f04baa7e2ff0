"""Execution of a command with a timeout and bounded output."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from evalkit._utils.errors import ConfigError
from evalkit._utils.records import frozen
from evalkit._utils.validation import format_short_repr

_HEAD_BYTES = 8_000
_TAIL_BYTES = 24_000
_ANSI_COLOR = re.compile(r"\x1b\[[0-9;]*m")
_INHERITED_VARIABLES = ("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ")
# Its input ends when this process does, even by SIGKILL. It then kills the process group in $1.
_REAPER = ("/bin/sh", "-c", 'read line; kill -s KILL -- "-$1"', "evalkit-reaper")


@frozen
class CommandResult:
    """The result of a command.

    Attributes:
        exit_code: `None` after a timeout.
        output: Its standard error, and its standard output unless that was read separately.
        seconds: Its duration.
        stdout: Its standard output, if that was read separately.
        is_stdout_complete: False if part of `stdout` was omitted, or may not have been read.
    """

    exit_code: int | None
    output: str
    seconds: float
    stdout: str = ""
    is_stdout_complete: bool = True

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def summary(self) -> str:
        if self.exit_code is None:
            return f"The command timed out after {self.seconds:.0f} s."
        if self.exit_code < 0:
            return f"The command was terminated by signal {-self.exit_code}."
        return f"The command exited with {self.exit_code}."


class _OutputBuffer:
    """The head and the tail of a stream."""

    def __init__(self, head_bytes: int = _HEAD_BYTES) -> None:
        self._head, self._tail = bytearray(), b""
        self._head_bytes, self._total_bytes = head_bytes, 0

    @property
    def omitted_bytes(self) -> int:
        return self._total_bytes - len(self._head) - len(self._tail)

    def append(self, chunk: bytes) -> None:
        head_capacity = self._head_bytes - len(self._head)
        self._head += chunk[:head_capacity]
        self._tail = (self._tail + chunk[head_capacity:])[-_TAIL_BYTES:]
        self._total_bytes += len(chunk)

    def drain(self, stream: IO[bytes]) -> None:
        with stream:
            while chunk := os.read(stream.fileno(), 1 << 16):
                self.append(chunk)

    def __str__(self) -> str:
        omitted_bytes = self.omitted_bytes
        # `Secrets.redact` recognizes this marker, and removes a secret that it splits.
        marker = f" [...] \n[{omitted_bytes:,} bytes omitted]\n [...] " if omitted_bytes else ""
        text = (self._head + marker.encode() + self._tail).decode(errors="replace")
        return _ANSI_COLOR.sub("", text)


def truncate_output(text: str) -> str:
    output = _OutputBuffer()
    output.append(text.encode(errors="replace"))
    return str(output)


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that a cancelled CI job leaves no command running."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def parse_argv(parameter: str, argv: object) -> tuple[str, ...]:
    """Return a program and its arguments as strings, or raise `ConfigError`."""
    if isinstance(argv, (list, tuple)) and argv:
        items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in argv]
        if all(isinstance(item, str) and "\0" not in item for item in items):
            return tuple(items)
    raise ConfigError(
        f'{parameter} must be a list of strings or paths, such as ["python", "main.py"], not '
        f"{format_short_repr(argv)}. No shell is used."
    )


def parse_variables(env: object) -> dict[str, str]:
    """Return the argument of an `env` parameter, or raise `ConfigError` without its values."""
    if env is not None and not isinstance(env, Mapping):
        raise ConfigError(f"env must be a dict of names and values, not a {type(env).__name__}.")
    variables = {}
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not re.fullmatch("[^=\0]+", name):
            raise ConfigError(f"env has the invalid variable name {format_short_repr(name)}.")
        if not isinstance(value, (str, os.PathLike)) or "\0" in os.fspath(value):
            raise ConfigError(
                f"env[{name!r}] must be a string without NUL, and is a {type(value).__name__}."
            )
        variables[name] = os.fspath(value)
    return variables


def create_minimal_variables(parent: Path) -> dict[str, str]:
    """Return `PATH`, the locale, and a new `HOME` and `TMPDIR`, which are created in `parent`."""
    variables = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    for name in ("HOME", "TMPDIR"):
        (parent / name.lower()).mkdir()
        variables[name] = str(parent / name.lower())
    return variables


class Process:
    """A running command, in a process group that outlives neither `wait` nor this process.

    Args:
        command: A shell line, or a list of arguments.
        directory: The working directory.
        env: All of its environment variables.
        stdin: Its standard input.
        stdout_limit: If set, standard output is read separately, and this many bytes are kept.

    Raises:
        OSError: The program cannot be started.
    """

    def __init__(
        self,
        command: str | Sequence[str],
        *,
        directory: Path,
        env: Mapping[str, str],
        stdin: str = "",
        stdout_limit: int | None = None,
    ) -> None:
        self._started, self._is_reaped = time.perf_counter(), False
        self._output, self._stdout = _OutputBuffer(), _OutputBuffer(stdout_limit or 0)
        # A file, since a command that never reads its input would block a pipe.
        with tempfile.TemporaryFile() as stdin_file:
            stdin_file.write(stdin.encode(errors="replace"))
            stdin_file.seek(0)
            self._process = subprocess.Popen(
                command.encode(errors="surrogateescape") if isinstance(command, str) else command,
                shell=isinstance(command, str),
                cwd=directory,
                env={**env, "PWD": str(directory)},
                stdin=stdin_file,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if stdout_limit else subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            self._reaper = subprocess.Popen(
                [*_REAPER, str(self._process.pid)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        """Kill the process group. Any thread may call this, and `wait` then returns."""
        if not self._is_reaped:
            # macOS returns EPERM for a group that holds only zombies.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def wait(self, timeout: float = threading.TIMEOUT_MAX) -> CommandResult:
        """Wait for the command to exit, kill what remains of its group, and return its result."""
        process = self._process
        buffers = [self._stdout, self._output] if process.stderr else [self._output]
        readers = [
            threading.Thread(target=buffer.drain, args=(stream,), daemon=True)
            for buffer, stream in zip(buffers, (process.stdout, process.stderr), strict=False)
        ]
        # `wait(timeout)` polls, which would add up to 50 ms to every command.
        waiter = threading.Thread(target=process.wait, daemon=True)
        try:
            for thread in (*readers, waiter):
                thread.start()
            waiter.join(min(timeout, threading.TIMEOUT_MAX))
            exit_code = process.returncode
        finally:
            self.kill()
            self._is_reaped = True
            self._reaper.kill()
            self._reaper.communicate()
            process.wait()
        for reader in readers:
            reader.join(1)  # A daemon that left the group may hold the pipe open indefinitely.
        return CommandResult(
            exit_code,
            str(self._output),
            time.perf_counter() - self._started,
            str(self._stdout),
            not self._stdout.omitted_bytes and not readers[0].is_alive(),
        )


def run_command(
    command: str | Sequence[str],
    *,
    directory: Path,
    env: Mapping[str, str],
    timeout: float,
    stdin: str = "",
) -> CommandResult:
    """Run a shell line or a list of arguments. Nothing in its process group outlives the call."""
    return Process(command, directory=directory, env=env, stdin=stdin).wait(timeout)
