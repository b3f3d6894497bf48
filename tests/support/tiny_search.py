"""Tiny embedding, reranking and late-interaction checkpoints, with the files that published ones have."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

from chiasm.verify.processors import load_processor
from tests.support import tiny
from tests.support.tiny_qwen import TEMPLATE, qwen

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
INSTRUCTION, QUERY_INSTRUCTION = "Represent the input.", "Find its page."
RERANKER_TEMPLATE = (
    "{% macro said(role) %}{% for m in messages if m.role == role %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|' ~ p.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endfor %}{% endmacro %}"
    "<|im_start|>user\n<Instruct>: {{ said('system') }}<Query>:{{ said('query') }}{{ '\n' }}"
    "<Document>:{{ said('document') }}<|im_end|>{{ '\n' }}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
YES, NO = 88, 77
MODULES = {
    "Transformer": "base.modules.transformer",
    "Pooling": "sentence_transformer.modules.pooling",
    "Normalize": "base.modules.normalize",
    "LogitScore": "cross_encoder.modules.logit_score",
    "Dense": "base.modules.dense",
}


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def add_modules(folder, steps, prompts, **template_kwargs):
    """Writes sentence-transformers' files. `steps` are the modules after the first, with their settings."""
    modules = [{"idx": 0, "name": "0", "path": "", "type": "Transformer"}]
    for number, (step, settings) in enumerate(steps.items(), 1):
        modules.append({"idx": number, "name": str(number), "path": f"{number}_{step}", "type": step})
        write_json(folder / f"{number}_{step}/config.json", settings)
    named = [x | {"type": f"sentence_transformers.{MODULES[x['type']]}.{x['type']}"} for x in modules]
    write_json(folder / "modules.json", named)
    scores = "LogitScore" in steps
    model = {"model_type": "CrossEncoder" if scores else "SentenceTransformer"}
    model |= {"prompts": prompts, "default_prompt_name": "default"}
    write_json(folder / "config_sentence_transformers.json", model)
    method = {"method": "forward", "method_output_name": "logits" if scores else "last_hidden_state"}
    settings = {
        "transformer_task": "any-to-any" if scores else "feature-extraction",
        "modality_config": {"text": method, "image": method, "message": method | {"format": "structured"}},
        "module_output_name": "causal_logits" if scores else "token_embeddings",
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True} | template_kwargs},
    }
    write_json(folder / "sentence_bert_config.json", settings)
    return folder


def as_embedder(folder, width, mode="lasttoken"):
    """Like Qwen3-VL-Embedding, whose tokenizer appends the token that is pooled."""
    tokenizer, end = Tokenizer.from_file(str(folder / "tokenizer.json")), "<|endoftext|>"
    special = [(end, tokenizer.token_to_id(end))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {end}", special_tokens=special)
    tokenizer.save(str(folder / "tokenizer.json"))
    steps = {"Pooling": {"embedding_dimension": width, "pooling_mode": mode}, "Normalize": {}}
    return add_modules(folder, steps, {"default": INSTRUCTION, "query": QUERY_INSTRUCTION, "document": ""})


def as_reranker(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/reranker.jinja").write_text(RERANKER_TEMPLATE)
    steps = {"LogitScore": {"true_token_id": YES, "false_token_id": NO}}
    return add_modules(folder, steps, {"default": INSTRUCTION}, chat_template="reranker")


def drop_head(folder, architecture, prefix="model.", **extra):
    """Saves the model as its class without an LM head does. Returns the whole model as it was."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    kept = {name.removeprefix(prefix): x for name, x in weights.items() if "lm_head" not in name}
    save_file(kept | extra, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"architectures": [architecture]})
    (folder / "generation_config.json").unlink()
    return model


class Retriever:
    """A checkpoint, and transformers' results for prompts that a test spells out."""

    def __init__(self, folder, model, projection=None):
        self.folder, self.model, self.projection = folder, model, projection
        self.processor = load_processor(folder, model.config)

    @torch.no_grad()
    def hidden(self, text, *images):
        inputs = self.processor(text=text, images=[list(images)] if images else None, return_tensors="pt")
        return self.model.model(**inputs).last_hidden_state[0]

    @torch.no_grad()
    def vectors(self, text, *images):
        hidden = self.hidden(text, *images)
        return torch.nn.functional.normalize(self.projection(hidden) if self.projection else hidden).numpy()

    @torch.no_grad()
    def logit(self, query, document, *images, instruction=INSTRUCTION):
        turn = f"<Instruct>: {instruction}<Query>:{query}\n<Document>:{document}"
        hidden = self.hidden(f"<|im_start|>user\n{turn}<|im_end|>\n<|im_start|>assistant\n", *images)
        logits = self.model.lm_head(hidden[-1])
        return float(logits[YES] - logits[NO])


def embedding_prompt(content, instruction=INSTRUCTION):
    turns = f"<|im_start|>system\n{instruction}<|im_end|>\n<|im_start|>user\n{content}<|im_end|>\n"
    return turns + "<|im_start|>assistant\n"


def embedder(folder, mode="lasttoken", **options):
    model = drop_head(qwen(folder, template=TEMPLATE, **options), "Qwen3VLModel")
    return Retriever(as_embedder(folder, 64, mode), model)


def reranker(folder, **options):
    model = transformers.AutoModelForImageTextToText.from_pretrained(qwen(folder, **options))
    return Retriever(as_reranker(folder), model)


def late_interaction(folder, architecture="ColQwen3", **options):
    """As colpali-engine saves its classes."""
    if architecture == "ColIdefics3":
        name, prefix, sizes = "linear", "", (48, 128)
        tiny.idefics3(folder)
    else:
        model_type = {"ColQwen2_5": "qwen2_5_vl", "ColQwen3": "qwen3_vl", "ColQwen3_5": "qwen3_5"}[
            architecture
        ]
        name, sizes = "custom_text_proj", (64, 320 if architecture == "ColQwen3" else 128)
        prefix = "" if architecture == "ColQwen2_5" else "model."
        qwen(folder, model_type, **options)
    projection = torch.nn.Linear(*sizes)
    projection.bias.data *= 10  # so that leaving it out shows
    model = drop_head(folder, architecture, prefix, **projection.state_dict(prefix=f"{name}."))
    return Retriever(folder, model, projection)
