"""A simulated GPU, on which the services' real start and real steps run with shapes and memory but no values.

    with simulated(H100) as gpu:
        engine = load_engine(checkpoint, settings)
        gpu.start_serving()
        engine.step()

Leaving the block raises `Faults` if the code did anything that would fail, stall or be slow on a real device.
It cannot show that a result is right: the tests in Triton's interpreter do that.
"""

from tests.gpu.simulated.cards import A100, CARDS, H100, L4, RTX_4090, Card
from tests.gpu.simulated.gpu import Faults, simulated

__all__ = ["A100", "CARDS", "H100", "L4", "RTX_4090", "Card", "Faults", "simulated"]
