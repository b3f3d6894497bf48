"""Runs transformers' model once over a prompt and a given answer, to get the answer's log-probabilities."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


@torch.inference_mode()
def logprobs_of(model: Any, prompt: Mapping[str, Tensor], answer: Sequence[int]) -> Tensor:
    """[len(answer), vocabulary]: the distribution that each token of `answer` was sampled from."""
    tail = torch.tensor([answer[:-1]], dtype=torch.long)
    endings = {"input_ids": tail, "attention_mask": torch.ones_like(tail)}
    endings |= dict.fromkeys(["token_type_ids", "mm_token_type_ids"], torch.zeros_like(tail))
    inputs: dict[str, Any] = {}
    for name, value in prompt.items():
        whole = torch.cat([value, endings[name]], 1) if name in endings else value
        inputs[name] = whole.to(model.device, model.dtype if whole.is_floating_point() else None)
    if model.config.model_type == "gemma4_unified":
        inputs["attention_mask"] = masks_of_generate(model, inputs)
    logits: Tensor = model(**inputs, logits_to_keep=len(answer)).logits[0, -len(answer) :]
    return logits.float().log_softmax(-1).cpu()


def masks_of_generate(model: Any, inputs: Mapping[str, Tensor]) -> Any:
    """`generate` makes image attention bidirectional only in sliding layers; a bare `forward`, in all."""
    return model.create_masks_for_generate(
        config=model.config,
        inputs_embeds=model.get_input_embeddings()(inputs["input_ids"]),
        attention_mask=inputs["attention_mask"],
        cache=None,
        position_ids=None,
        mm_token_type_ids=inputs.get("mm_token_type_ids"),
    )
