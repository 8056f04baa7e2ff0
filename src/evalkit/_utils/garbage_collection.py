"""Making garbage collections less frequent while a run allocates many short-lived objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Under the default of 2,000, the objects of trials in flight survive into the older generations.
_YOUNG_THRESHOLD = 50_000


@contextmanager
def raise_collection_threshold(threshold: int = _YOUNG_THRESHOLD) -> Iterator[None]:
    """Raise the youngest generation's threshold, and restore it unless other code changed it."""
    original, *older = gc.get_threshold()
    # 0 disables collection. A concurrent run may have raised the threshold, and will restore it.
    if not 0 < original < threshold:
        yield
        return
    gc.set_threshold(threshold, *older)
    try:
        yield
    finally:
        current, *older = gc.get_threshold()
        if current == threshold:
            gc.set_threshold(original, *older)
