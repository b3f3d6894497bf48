"""Pauses Python's garbage collector while a service loads, and exempts what it loaded from collection."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused(freeze: bool = True) -> Iterator[None]:
    """Disable garbage collection inside the block, and then call gc.freeze().

    Importing torch and transformers creates a million long-lived objects, and every full collection would
    stall all streams to visit them. Frozen objects are never freed, so a library passes freeze=False.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        if freeze:
            gc.collect()
            gc.freeze()
    finally:
        if was_enabled:
            gc.enable()
