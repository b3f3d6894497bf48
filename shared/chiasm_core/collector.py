"""Pauses Python's garbage collector while a service loads, and exempts what it loaded from collection."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused(freeze: bool = True) -> Iterator[None]:
    """Disable garbage collection inside the block, and then call gc.freeze().

    Importing torch and transformers creates a million long-lived objects, and every full collection would
    stall all streams to visit them. Frozen objects are never freed, so a library passes freeze=False.
    The garbage is collected first. To spare that collection a visit to the modules, call gc.freeze() after
    the block's imports.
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
