"""The encoder's Prometheus metrics."""

from prometheus_client import Counter, Gauge

TILES = Gauge("chiasm_encoder_tiles", "Tiles waiting for the tower, or running in it.", ["state"])
ENCODED = Counter("chiasm_encoder_tiles_encoded", "Tiles that went through the tower.")
BATCHES = Counter("chiasm_encoder_batches", "Passes of the tower.")
BUSY = Counter("chiasm_encoder_busy_seconds", "Time spent in the tower.")
