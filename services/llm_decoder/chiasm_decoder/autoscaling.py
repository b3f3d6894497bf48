"""How many decoders the load calls for. Serve sees no request pass, so the replicas tell it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Serve's controller loads this module, and has no use for torch
    from chiasm_decoder.engine.thread import EngineThread

KV_TARGET = 0.8  # of a pool: a fuller one soon preempts
USUAL_SEQUENCES = 64  # that the decoder runs which `target_ongoing_requests` is meant for


def load(thread: "EngineThread") -> dict[str, float]:
    """On a GPU that runs more sequences than usual, each counts for that much less."""
    capacity = thread.engine.capacity
    weight = min(1, USUAL_SEQUENCES / capacity.max_sequences) if capacity.queue else 1
    return {"sequences": len(thread.outboxes) * weight, "kv_usage": thread.engine.cache.usage}


def follow_tokens(context: Any) -> tuple[float, dict[str, Any]]:
    """A Serve policy: replicas enough for the sequences, and for the tokens that those hold.

    `target_ongoing_requests` is the sequences for one replica. Serve rounds up, waits and bounds.
    """
    reports = context.aggregated_metrics or {}
    if not reports.get("sequences"):  # as after a restart of the head, when silence is not idleness
        return context.target_num_replicas, {}
    by_sequences = sum(reports["sequences"].values()) / context.config.get_target_ongoing_requests()
    return max(by_sequences, sum(reports["kv_usage"].values()) / KV_TARGET), {}
