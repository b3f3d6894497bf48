"""Speeds up the imports that follow it. Every process of a local Ray preloads this module."""

import gc
import sys

# Serve imports these wherever they are installed: 0.5 s and 45 MB a process, of no use to a decoder.
for name in ("pandas", "pyarrow"):
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]
gc.set_threshold(max(gc.get_threshold()[0], 10_000))
