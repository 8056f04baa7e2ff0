"""Runs in the tested projects' commands, a third of whose time would be garbage collection."""

import atexit
import gc

gc.disable()
atexit.register(gc.freeze)
