"""`chiasm verify` for an embedding or reranking model: compares its vectors or scores with transformers'."""

import torch
from torch import Tensor

from chiasm.verify.comparison import difference, expected_outputs, tolerance_for
from chiasm.verify.pooling_reference import QUERY, PoolingReference
from chiasm.verify.prompts import Prompt
from chiasm.verify.reference import Inputs
from chiasm.verify.served import content_part, post
from chiasm_core.compute.backend import Backend

COMPARED = {"embed": "unit vectors", "token_embed": "the tokens' unit vectors", "score": "logits"}

Output = tuple[int, Tensor]  # a prompt's number of tokens, and the server's result


def ask(port: int, prompt: Prompt, reference: PoolingReference) -> Output:
    given = {"content": [content_part(item) for item in prompt]}
    if reference.config.task == "score":
        reply = post(port, "/score", {"queries": QUERY, "documents": given, "use_activation": False})
    else:
        reply = post(port, "/pooling", {"input": given, "use_activation": True})
    [entry] = reply["data"]
    return reply["usage"]["prompt_tokens"], torch.tensor(entry["score" if "score" in entry else "data"])


def report(
    reference: PoolingReference, backend: Backend, inputs: dict[str, Inputs], outputs: list[Output]
) -> bool:
    """Prints the comparison, and returns whether the two agree."""
    expected, drift = expected_outputs(
        reference, backend, lambda model: [reference.output(model, given) for given in inputs.values()]
    )
    largest = 0.0
    for (name, given), (tokens, found), wanted in zip(inputs.items(), outputs, expected, strict=True):
        length = given["input_ids"].shape[1]
        apart = difference(found, wanted) if tokens == length else torch.inf
        verdict = f"largest difference {apart:.2e}" if tokens == length else f"but the reference has {length}"
        print(f"{name:<10} {tokens:>6} prompt tokens, {verdict}")
        largest = max(largest, apart)
    tolerance = tolerance_for(drift)
    print(
        f"{'PASSED' if largest <= tolerance else 'FAILED'}: {COMPARED[reference.config.task]} differ from "
        f"transformers' in float32 by at most {largest:.2e}. The tolerance in {backend.dtype_name} is "
        f"{tolerance:.2g}.\nNote: Both sides use the template and the pooling that Chiasm read from the "
        "checkpoint. /tokenize shows the prompt."
    )
    return largest <= tolerance
