"""The reference for an embedding or reranking model: transformers' forward pass, then pooling."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from safetensors import safe_open
from torch import Tensor

from chiasm.verify.processors import load_processor
from chiasm.verify.prompts import Prompt, images_in
from chiasm.verify.reference import Inputs, Reference
from chiasm_core.checkpoint import Checkpoint, plain_name
from chiasm_core.checkpoint.adapters import read_adapter
from chiasm_core.checkpoint.pooling import PROJECTION
from chiasm_core.checkpoint.stored import Stored, contents
from chiasm_core.checkpoint.tokenizer import load_tokenizer
from chiasm_core.compute.backend import Backend
from chiasm_core.settings import ServeSettings
from chiasm_gateway.prompt.template import find_template

QUERY = "Which picture has a red disc?"  # a reranker scores each prompt as a document for this


def read(stored: Stored) -> Tensor:
    with safe_open(stored.file, "pt") as file:
        tensor: Tensor = file.get_tensor(stored.name)
    return tensor


class PoolingReference:
    def __init__(self, checkpoint: Checkpoint, settings: ServeSettings) -> None:
        assert checkpoint.pooling
        self.checkpoint = checkpoint
        self.config = checkpoint.pooling
        self.settings = settings
        self.has_tower = "vision_config" in checkpoint.description

    def inputs(self, prompt: Prompt) -> Inputs:
        checkpoint, config, override = self.checkpoint, self.config, self.settings.chat_template
        if config.converted:
            return Reference(checkpoint, self.settings).inputs(prompt)
        turns: list[tuple[str, Prompt]] = (
            [("system", [config.default_prompt])] if config.default_prompt else []
        )
        turns += [("query", [QUERY]), ("document", prompt)] if config.task == "score" else [("user", prompt)]
        tokenizer = load_tokenizer(checkpoint.folder)
        own = None if override else config.template
        template = own or find_template(checkpoint, override, tokenizer.chat_template)
        options = {"add_generation_prompt": config.add_generation_prompt, **config.template_kwargs}
        messages = [{"role": role, "content": self._content(parts)} for role, parts in turns]
        text = str(tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        options = {"add_special_tokens": (config.add_special_tokens or self.has_tower) and not has_bos}
        if not self.has_tower:
            return dict(tokenizer(text, return_tensors="pt", **options))
        images = [found] if (found := images_in(prompt)) else None
        options |= checkpoint.processing_kwargs("image") | self.settings.mm_processor_kwargs
        processor = load_processor(checkpoint.folder, checkpoint.config)
        return dict(processor(text=text, images=images, return_tensors="pt", **options))

    def _content(self, parts: Prompt) -> Any:
        modalities = self.checkpoint.read("sentence_bert_config.json").get("modality_config", {})
        if modalities.get("message", {}).get("format") == "flat" and not images_in(parts):
            return "".join(map(str, parts))
        return [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]

    @torch.no_grad()
    def load(self, backend: Backend) -> Any:
        """The generative class, which reads every spelling of the weights. Only a reranker uses its head."""
        checkpoint = self.checkpoint
        if self.config.converted:
            return Reference(checkpoint, self.settings).load(backend)
        auto = (
            transformers.AutoModelForImageTextToText if self.has_tower else transformers.AutoModelForCausalLM
        )
        model = auto.from_pretrained((checkpoint.base or checkpoint).folder, dtype=backend.dtype)
        weights = {plain_name(name): weight for name, weight in model.named_parameters()}
        if self.config.projection:
            stored = {
                plain_name(x.name): x for file in checkpoint.weight_files("text") for x in contents(file)
            }
            outputs, width = stored[f"{PROJECTION}.weight"].shape
            model.projection = torch.nn.Linear(width, outputs, dtype=backend.dtype)
            for name, weight in model.projection.named_parameters(PROJECTION):
                weights[name] = weight.copy_(read(stored[name]))
        if checkpoint.base:
            adapter = read_adapter(checkpoint.name, checkpoint.folder)
            for name, replaced in adapter.replaced.items():
                weights[name].copy_(read(replaced))
            for layer, pair in adapter.pairs.items():
                update = pair.scale * read(pair.b).flatten(1).float() @ read(pair.a).flatten(1).float()
                weights[f"{layer}.weight"] += update.view_as(weights[f"{layer}.weight"])
        return model.to(backend.device)

    @torch.inference_mode()
    def output(self, model: Any, inputs: Inputs) -> Tensor:
        """A vector, a vector for each token, or a reranker's logit."""
        config = self.config
        given = {
            k: x.to(model.device, model.dtype if x.is_floating_point() else None) for k, x in inputs.items()
        }
        if config.task == "score":
            logits: Tensor = model(**given, logits_to_keep=1).logits[0, -1, list(config.score_tokens)].float()
            return (logits[0] - logits[1:].sum()).cpu()
        hidden = model.base_model(**given).last_hidden_state[0]
        hidden = (model.projection(hidden) if config.projection else hidden).float().cpu()
        pooled: Tensor = {"last": hidden[-1], "mean": hidden.mean(0), "all": hidden}[config.method]
        return F.normalize(pooled, dim=-1)
