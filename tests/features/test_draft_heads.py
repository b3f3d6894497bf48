"""Trained draft heads: their logits against transformers' layers, and their effect on the engine's steps."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams, Span
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.runner import head_drafter
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.startup.loading import load_engine
from tests.decoder.test_engine import run
from tests.support import tiny_gemma4
from tests.support.tiny_glm_ocr import glm_ocr
from tests.support.tiny_qwen import qwen

PROMPT, DEPTH = list(range(20, 57)), 3  # longer than a step's tokens, a KV block and Gemma's window
MTP_MODELS = {
    "qwen3_5": partial(qwen, model_type="qwen3_5"),
    "qwen3_5_moe": partial(qwen, model_type="qwen3_5_moe"),
    "glm_ocr": glm_ocr,
}


def engine_of(folder, head, **changes):
    settings = {"device": "cpu", "threads": 1, "max_model_len": 128, "step_tokens": 16, "max_sequences": 16}
    settings |= {"draft_head": head and str(head), "speculate": DEPTH} | changes
    return load_engine(Checkpoint.open(str(folder)), DecoderSettings(**settings))


@pytest.fixture(autouse=True)
def always_draft(monkeypatch):
    monkeypatch.setattr(head_drafter, "HEAD_COST", -1)


def drafts_of(engine):
    """Generates from PROMPT, and returns each step's tokens so far with the logits of its draft."""
    sequence, head = Sequence(GenerateRequest("", PROMPT, [], SamplingParams(16))), engine.model.draft_head
    logits, steps, outputs = [], [], head.outputs
    head.outputs = lambda x: (result := outputs(x), logits.append(result[0][0].clone()))[0]
    engine.scheduler.add(sequence)
    while engine.busy:
        engine.step()
        steps += [(list(sequence.tokens), torch.stack(logits))] if len(logits) == DEPTH else []
        logits.clear()
    assert len(steps) >= 3
    return steps


class ReferenceMtp:
    """A plain forward pass of an MTP head, over the whole sequence each time, in transformers' own layer."""

    def __init__(self, folder):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.text = text = self.model.model.language_model
        self.is_glm, weights = "glm" in text.config.model_type, load_file(folder / "model.safetensors")
        prefix = f"model.language_model.layers.{len(text.layers)}." if self.is_glm else "mtp."
        own = {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}
        self.layer = deepcopy(text.layers[-1])
        inner = "" if self.is_glm else "layers.0."
        self.layer.load_state_dict({name: own[inner + name] for name in self.layer.state_dict()})
        names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"]
        *norms, projection = ["enorm", "hnorm", "shared_head.norm", "eh_proj"] if self.is_glm else names
        self.norms, self.projection = [deepcopy(text.norm) for _ in norms], own[f"{projection}.weight"]
        for norm, name in zip(self.norms, norms, strict=True):
            norm.load_state_dict({"weight": own[f"{name}.weight"]})

    @torch.no_grad()
    def logits(self, tokens):
        ids, found = torch.tensor([tokens]), []
        hidden = self.text(ids[:, :-1]).last_hidden_state
        for _ in range(DEPTH):
            both = self.norms[0](self.text.embed_tokens(ids[:, 1:])), self.norms[1](hidden)
            x, length = torch.cat(both, -1) @ self.projection.T, hidden.shape[1]
            rotation = self.text.rotary_emb(x, torch.arange(length).expand(3, 1, -1))
            mask = torch.full((length, length), -torch.inf).triu(1)[None, None]
            x = self.layer(x, position_embeddings=rotation, attention_mask=mask)[:, -1:]
            found.append(self.model.lm_head(self.norms[2](x))[0, 0])
            hidden = torch.cat([hidden, x if self.is_glm else self.norms[2](x)], 1)
            ids = torch.cat([ids, found[-1].argmax().view(1, 1)], 1)
        return torch.stack(found)


@pytest.mark.parametrize(("name", "kernels"), [*((name, True) for name in MTP_MODELS), ("qwen3_5", False)])
def test_an_mtp_heads_logits_equal_a_plain_forward_pass(tmp_path, name, kernels):
    reference = ReferenceMtp(MTP_MODELS[name](tmp_path))
    steps = drafts_of(engine_of(tmp_path, "mtp", kernels=kernels))
    for tokens, logits in (steps[0], steps[1], steps[-1]):
        torch.testing.assert_close(logits, reference.logits(tokens), atol=2e-3, rtol=1e-3)


def assistant(folder, target, clustered):
    """Saves a narrow assistant for the tiny Gemma 4 whose text config is `target`."""
    text = tiny_gemma4.TEXT | tiny_gemma4.OWN_TEXT["small" if clustered else "dense"]
    text |= {"hidden_size": 32, "num_hidden_layers": 2, "layer_types": tiny_gemma4.PAIR}
    text |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": False, "use_bidirectional_attention": None}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"vocab_size": target.vocab_size, "final_logit_softcapping": None}
    config = transformers.Gemma4AssistantConfig(
        text_config=transformers.Gemma4TextConfig(**text),
        backbone_hidden_size=target.hidden_size,
        use_ordered_embeddings=clustered,
        num_centroids=16,
        centroid_intermediate_top_k=3,
    )
    torch.manual_seed(0)
    model = transformers.Gemma4AssistantForCausalLM(config).eval()
    tiny_gemma4.vary_buffers(model)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    if clustered:
        model.masked_embedding.token_ordering.copy_(torch.randperm(target.vocab_size))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", ["small", "dense"])
@torch.no_grad()
def test_a_gemma_assistants_logits_equal_transformers(tmp_path, kind):
    folder = tiny_gemma4.gemma4(tmp_path / "model", kind, text={"vocab_size": 1024})
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    text = whole.model.language_model
    reference = assistant(tmp_path / "assistant", text.config, clustered=kind == "small")
    steps = drafts_of(engine_of(folder, tmp_path / "assistant"))
    for tokens, logits in (steps[0], steps[-1]):
        output = text(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        states, hidden = dict(output.shared_kv_states), output.last_hidden_state[:, -1:]
        window = text.config.sliding_window
        states["sliding_attention"] = [x[:, :, -window:] for x in states["sliding_attention"]]
        token, position = torch.tensor([tokens[-1:]]), torch.tensor([[len(tokens) - 1]])
        for ours in logits:
            inputs = torch.cat([text.embed_tokens(token), hidden], -1)
            output = reference(inputs_embeds=inputs, position_ids=position, shared_kv_states=states)
            token, hidden, expected = output.logits.argmax(-1), output.last_hidden_state, output.logits[0, 0]
            kept = ours.isfinite()
            assert kept.sum() == (3 * 1024 // 16 if kind == "small" else 1024) and ours.argmax() == token
            torch.testing.assert_close(ours[kept], expected[kept], atol=2e-3, rtol=1e-3)
    with pytest.raises(SetupError, match="assistant of another model"):
        engine_of(tiny_gemma4.gemma4(tmp_path / "other", kind), tmp_path / "assistant")


@pytest.mark.parametrize("name", ["qwen3_5", "glm_ocr"])
def test_a_head_changes_no_token_with_images_shared_prefixes_and_preemption(tmp_path, name):
    def answers(head, **changes):
        engine = engine_of(tmp_path, head, kv_cache_tokens=128, **changes)
        if head:  # a random head is never right, unless both it and the model keep to two tokens
            bias, outputs = torch.zeros(engine.model.shape.vocabulary), engine.model.draft_head.outputs
            bias[7:9] = 1000
            engine.model.draft_head.outputs = lambda x: (outputs(x)[0] + bias, outputs(x)[1])
        sequences = []
        for seed in range(4):
            sampling = SamplingParams(
                30 + seed, temperature=2, seed=seed, allowed_tokens=[7, 8], top_logprobs=0
            )
            spans = [Span(10, "tile", 0, 12, grid=(3, 4))]
            sequences.append(Sequence(GenerateRequest("", PROMPT[: 34 + seed], spans, sampling)))
            sequences[-1].embeddings.tiles["tile"] = torch.ones(12, engine.model.shape.width).cumsum(0).sin()
        return engine.scheduler, run(engine, sequences)

    MTP_MODELS[name](tmp_path)
    scheduler, said = answers("mtp")
    assert said == answers(None, speculate=0)[1]
    assert 10 < scheduler.accepted_tokens < scheduler.draft_tokens
    assert scheduler.preemptions or scheduler.cache.states  # a recurrent model's admission avoids it


def test_a_head_that_is_never_right_stops_drafting(tmp_path, monkeypatch):
    monkeypatch.undo()
    engine = engine_of(glm_ocr(tmp_path), "mtp")
    run(engine, [Sequence(GenerateRequest("", PROMPT, [], SamplingParams(80, temperature=5)))])
    assert 0 < engine.scheduler.draft_tokens < 10


def test_a_head_that_the_checkpoint_lacks_is_refused(tmp_path):
    with pytest.raises(SetupError, match="has no MTP weights"):
        engine_of(qwen(tmp_path, "qwen3_5", published=False), "mtp")
    with pytest.raises(SetupError, match="is neither"):
        engine_of(tmp_path, glm_ocr(tmp_path / "other"))
