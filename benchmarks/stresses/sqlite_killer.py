"""The command line, killed within a write to the store. It is copied into a scenario's directory.

`KILL_AT` is `KIND INDEX SECONDS`: the kill comes that long after the statement, or the block of
SQLite instructions, with that index. Without it, the counts of both are written to `sqlite-counts`.
"""

import atexit
import json
import os
import signal
import sqlite3
import threading
from collections import Counter
from pathlib import Path

from evalkit.cli.app import main

_INSTRUCTIONS_PER_BLOCK = 20
counts = Counter()
kill_kind, kill_index, kill_delay = os.environ.get("KILL_AT", "none 0 0").split()


def count_event(kind):
    if (kind, counts[kind]) == (kill_kind, int(kill_index)):
        if not float(kill_delay):
            os.kill(os.getpid(), signal.SIGKILL)
        # SQLite releases the GIL, so this can fall within a commit or a checkpoint.
        threading.Timer(float(kill_delay), os.kill, (os.getpid(), signal.SIGKILL)).start()
    counts[kind] += 1


def connect_with_hooks(database, *args, connect=sqlite3.connect, **kwargs):
    connection = connect(database, *args, **kwargs)
    if "mode=rw" in database:
        connection.set_trace_callback(lambda _sql: count_event("statement"))
        connection.set_progress_handler(lambda: count_event("block"), _INSTRUCTIONS_PER_BLOCK)
    return connection


sqlite3.connect = connect_with_hooks
atexit.register(lambda: Path("sqlite-counts").write_text(json.dumps(counts)))
main()
