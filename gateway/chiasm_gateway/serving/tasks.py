"""Which routes each kind of model serves."""

from chiasm_core.checkpoint.pooling import Task
from chiasm_core.errors import RequestError

SCORING_ROUTES = "/v1/rerank, /v2/rerank and /score"
SERVES: dict[Task, str] = {
    "generate": "generates text. It serves /v1/chat/completions, /v1/completions, /v1/responses and "
    "/v1/messages. With --runner pooling it would embed",
    "embed": f"is an embedding model. It serves /v1/embeddings, /v2/embed, /pooling, {SCORING_ROUTES}",
    "token_embed": f"is a late-interaction model. It serves /pooling, {SCORING_ROUTES}",
    "score": f"is a reranker. It serves {SCORING_ROUTES}",
}


class WrongTask(RequestError):
    """The model that a request names cannot serve its route."""

    code = "unsupported_task"
    needed: tuple[Task, ...] = ()


def require_task(task: Task, *needed: Task) -> None:
    if task not in needed:
        error = WrongTask(f"this model {SERVES[task]}.", "model")
        error.needed = needed
        raise error
