"""Hooks into the services of a Stack, and a check that they hold nothing."""

import threading
from dataclasses import replace


def before_each_step(decoder, action, drafts=False):
    """Unless `drafts` is set, this turns speculation off, so that each step gives a sequence one token."""
    planner = decoder.engine.scheduler.drafts
    planner.capacity = planner.capacity if drafts else replace(planner.capacity, speculate=0)
    forward = decoder.engine.runner.forward
    decoder.engine.runner.forward = lambda batch: (action(batch), forward(batch))[1]


def pause(seconds):
    threading.Event().wait(seconds)


def all_is_free(client):
    engine, decoder = client.stack.decoders[0].engine, client.stack.decoders[0].decoder
    held = ["chiasm_gateway_requests", "chiasm_gateway_bytes"]
    return (
        not any(map(client.metric, held))
        and not client.metric("chiasm_encoder_tiles", state="waiting")
        and not (
            engine.busy
            or decoder.slots.held.total()
            or client.stack.decoders[0].app.message_bytes.held.total()
        )
        and not (decoder.feeder.memory.held or decoder.feeder.memory.waiting)
        and all(pool.available == pool.size for pool in engine.cache.pools)
    )
