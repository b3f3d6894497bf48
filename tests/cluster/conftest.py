import threading

import pytest

from chiasm_encoder.towers import Encoder


@pytest.fixture
def tower_gate(monkeypatch):
    """An event that blocks every vision tower while it is cleared. `arrived` lists the towers that came."""
    gate, encode = threading.Event(), Encoder.__call__
    gate.set()
    gate.arrived = []

    def gated(self, tiles):
        gate.arrived.append(self)
        gate.wait(30)
        return encode(self, tiles)

    monkeypatch.setattr(Encoder, "__call__", gated)
    yield gate
    gate.set()
