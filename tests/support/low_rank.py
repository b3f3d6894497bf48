"""A linear layer with adapters, made without a checkpoint."""

from chiasm_core.compute.low_rank import with_slots


def adapted(backend, layer, factors):
    """A copy of `layer` in which adapter id n applies `factors[n - 1]`."""
    rank = max(1, *(len(own.a) for own in factors))
    result, slots = with_slots(backend, layer, len(factors), [len(factors[0].b)], rank)
    for slot, own in enumerate(factors, 1):
        slots.set(slot, [own])
    return result
