"""Places the decoder replicas of several models on a machine's devices, and divides each device's memory."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from chiasm_core.errors import SetupError
from chiasm_core.machine import show_bytes


@dataclass(frozen=True)
class Demand:
    """What one replica needs."""

    model: int  # the same for all replicas of a model
    weights: int  # bytes
    devices: tuple[str, ...]  # those that it may run on
    fraction: float | None = None  # of a device's free memory, for all of its model's replicas there


def assign_devices(demands: Sequence[Demand], free: Mapping[str, int]) -> list[str]:
    """Gives each replica the device with most memory left: those with no choice first, then the largest."""
    left, chosen = dict(free), {}
    for index, demand in sorted(enumerate(demands), key=lambda x: (len(x[1].devices), -x[1].weights)):
        chosen[index] = device = max(demand.devices, key=left.__getitem__)
        left[device] -= int(demand.fraction * free[device]) if demand.fraction else demand.weights
    return [chosen[index] for index in range(len(demands))]


def divide(demands: Sequence[Demand], device: str, free: int, fraction: float) -> list[int]:
    """The bytes for each replica on one device: its weights, and an equal part of what all weights leave.

    A model with a fraction of its own gets exactly that, and the others divide the rest of `fraction`.
    """
    replicas = Counter(demand.model for demand in demands)
    fixed = [int(free * (demand.fraction or 0) / replicas[demand.model]) for demand in demands]
    if sum(fixed) > free:
        raise SetupError(f"The --memory-fraction values of the models on {device} add up to more than 1.")
    others = [demand.weights for demand in demands if not demand.fraction]
    room = int(free * fraction) - sum(fixed)
    if others and sum(others) > room:
        raise SetupError(
            f"The models' weights need {show_bytes(sum(others))} together, but only "
            f"{show_bytes(max(0, room))} of {device} memory is free for them. "
            "See --quantization, --decoders and --memory-fraction."
        )
    spare = (room - sum(others)) // max(1, len(others))
    return [size or demand.weights + spare for size, demand in zip(fixed, demands, strict=True)]


def place(demands: Sequence[Demand], free: Mapping[str, int], fraction: float) -> list[tuple[str, int]]:
    """Each replica's device, and the bytes that it may take there."""
    devices = assign_devices(demands, free)
    sizes: dict[int, int] = {}
    for device in set(devices):
        here = [index for index, chosen in enumerate(devices) if chosen == device]
        shares = divide([demands[index] for index in here], device, free[device], fraction)
        sizes |= dict(zip(here, shares, strict=True))
    return [(device, sizes[index]) for index, device in enumerate(devices)]
