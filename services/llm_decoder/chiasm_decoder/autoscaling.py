"""Ray Serve's autoscaling of decoders. Requests bypass its proxy, so the replicas report their load."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Serve's controller loads this module, and has no use for torch
    from chiasm_decoder.engine.thread import EngineThread

KV_TARGET = 0.8  # KV cache usage; beyond it, sequences are soon preempted
USUAL_SEQUENCES = 64  # the batch size that `target_ongoing_requests` is meant for


def load(thread: "EngineThread") -> dict[str, float]:
    """A replica's load. On a GPU with a larger batch than usual, each sequence weighs that much less."""
    capacity = thread.engine.capacity
    weight = min(1, USUAL_SEQUENCES / capacity.max_sequences) if capacity.queue else 1
    return {"sequences": len(thread.outboxes) * weight, "kv_usage": thread.engine.cache.usage}


def follow_tokens(context: Any) -> tuple[float, dict[str, Any]]:
    """A Serve autoscaling policy: enough replicas for both the sequences and their KV cache.

    `target_ongoing_requests` is the number of sequences for one replica. Serve rounds, delays and clamps.
    """
    reports = context.aggregated_metrics or {}
    if not reports.get("sequences"):  # as after a restart of Ray's head, which does not mean no load
        return context.target_num_replicas, {}
    by_sequences = sum(reports["sequences"].values()) / context.config.get_target_ongoing_requests()
    return max(by_sequences, sum(reports["kv_usage"].values()) / KV_TARGET), {}
