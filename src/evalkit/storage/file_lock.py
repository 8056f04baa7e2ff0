"""File locks that belong to one descriptor.

POSIX record locks, which SQLite uses, belong to the process: closing any descriptor of the file
releases them, so an agent that only reads the file does. `flock` and Windows locks are unaffected.
"""

import os
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path

# Held during every database session. `fork` waits for it, so a child never inherits an open SQLite
# connection, which it could roll back or checkpoint on exit.
process_lock = threading.RLock()


class LockableFile:
    """An open descriptor. Its lock is released by `close` or by the death of the process."""

    def __init__(self, path: Path, flags: int = os.O_RDONLY) -> None:
        with process_lock:
            self.descriptor = os.open(path, flags | getattr(os, "O_BINARY", 0), 0o600)
            self._finalizer = weakref.finalize(self, os.close, self.descriptor)
            _open_files.add(self)

    def try_lock(self, *, shared: bool = False) -> bool:
        """Acquire the lock without blocking. Return False if another descriptor holds it."""
        try:
            _lock_descriptor(self.descriptor, shared)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        """Release the lock. Later I/O fails with EBADF instead of reaching a reused descriptor."""
        if self.descriptor >= 0:
            # A subprocess shares the lock between its fork and its exec, so closing is not enough.
            with suppress(OSError):
                _unlock_descriptor(self.descriptor)
            self._close_descriptor()

    def _close_descriptor(self) -> None:
        self.descriptor = -1
        self._finalizer()


_open_files: weakref.WeakSet[LockableFile] = weakref.WeakSet()

if sys.platform == "win32":
    import msvcrt

    # Windows locks are mandatory, so the locked byte lies beyond any data.
    _LOCK_OFFSET = 1 << 40

    def _lock_descriptor(descriptor: int, shared: bool) -> None:
        os.lseek(descriptor, _LOCK_OFFSET, os.SEEK_SET)
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError from error

    def _unlock_descriptor(descriptor: int) -> None:
        os.lseek(descriptor, _LOCK_OFFSET, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

    def open_directory_lock(directory: Path) -> LockableFile:
        """Open a file that stands for `directory`, which Windows cannot lock."""
        return LockableFile(directory / "runs.sqlite.lock", os.O_RDONLY | os.O_CREAT)

else:
    import fcntl

    def _lock_descriptor(descriptor: int, shared: bool) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)

    def _unlock_descriptor(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def open_directory_lock(directory: Path) -> LockableFile:
        """Open `directory` itself, whose lock needs no write access and outlasts its files."""
        return LockableFile(directory)

    def _close_inherited_files() -> None:
        """Keep a forked child from writing to a journal, or from holding a dead parent's locks."""
        for file in list(_open_files):
            file._close_descriptor()
        process_lock.release()

    os.register_at_fork(
        before=process_lock.acquire,
        after_in_parent=process_lock.release,
        after_in_child=_close_inherited_files,
    )
