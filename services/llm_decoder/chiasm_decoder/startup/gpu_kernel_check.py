"""Checks at startup that the Triton kernels, the sampler and the CUDA graphs agree with plain torch."""

import logging
from array import array
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import chain, islice, pairwise, product
from typing import Any

import numpy as np
import torch

from chiasm_core.compute.gpu.tuning import noise
from chiasm_core.compute.kernel_check import CheckFailed, checking, require_close
from chiasm_core.compute.metadata import AttentionMetadata, KeySelection
from chiasm_core.errors import SetupError
from chiasm_core.protocol.keys import BLOCK_TOKENS
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams, Span, Token
from chiasm_decoder.cache.blocks import NO_STATE, blocks_for
from chiasm_decoder.cache.capacity import Capacity, PageLayout
from chiasm_decoder.model.context import ForwardContext
from chiasm_decoder.model.gemma4_layer import Gemma4Layer
from chiasm_decoder.model.operations import choose_operations
from chiasm_decoder.model.operations.plain import attend_gathered, make_groups
from chiasm_decoder.model.shapes import AttentionShape, DeltaNetShape
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.batch import build_batch
from chiasm_decoder.runner.eager import EagerForward
from chiasm_decoder.runner.graphs import DecodeGraph, GraphForward, StepGraph
from chiasm_decoder.runner.input_batch import count_tokens
from chiasm_decoder.runner.sampling.device import sample_all
from chiasm_decoder.runner.sampling.host import sample
from chiasm_decoder.scheduling.embeddings import PromptEmbeddings
from chiasm_decoder.scheduling.sequence import Chunk, Sequence

log = logging.getLogger(__name__)

# Three sequences' lengths after each step: an eager prefill, then a prefill with decodes in one CUDA graph,
# then only decodes in another. Both graphs are padded.
STEPS = [(0, 0, 0), (50, 3, 1), (90, 4, 2), (91, 5, 3)]
WINDOW = 20
SELECTED_GROUPS = 2  # in the check of sparse attention
# Two batches, since a penalty or a bias in any row makes the sampler's kernels run in float64.
SAMPLINGS = [
    [
        SamplingParams(1, temperature=1, top_k=20, top_p=0.95, seed=3),
        SamplingParams(1, temperature=1.3, top_p=0.9, seed=4),
    ],
    [
        SamplingParams(1, top_logprobs=3),
        SamplingParams(1, temperature=0.7, min_p=0.01, seed=1, repetition_penalty=1.3, logit_bias={2: 4.0}),
        SamplingParams(1, temperature=1, top_k=40, top_p=0.9, seed=2, frequency_penalty=0.5, top_logprobs=0),
    ],
]


def shallow(model: TextModel) -> TextModel:
    """A copy of the model with only the first layer of each distinct shape."""
    probe, distinct = copy(model), list(dict.fromkeys(model.shape.layers))
    probe.shape, probe.ngram_embeddings = replace(model.shape, layers=distinct, ngrams=None), {}
    probe.layers = [copy(model.layers[model.shape.layers.index(layer)]) for layer in distinct]
    return probe


def in_plain_torch(model: TextModel) -> TextModel:
    plain = copy(model)
    plain.backend = replace(model.backend, triton=False)
    plain.ops = choose_operations(plain.backend, model.shape.epsilon)
    return plain


def dummy_sequence(model: TextModel, length: int, blocks: list[int], **request_fields: Any) -> Sequence:
    """A sequence with a random prompt that no scheduler manages, whose KV cache is in `blocks`."""
    held = model.shape.vocab_shard or range(model.shape.vocabulary)
    prompt = np.random.default_rng(length).integers(held.start, held.stop, length).tolist()
    sequence = Sequence(replace(GenerateRequest("", prompt, [], SamplingParams(1)), **request_fields))
    sequence.allocation.block_tables = [array("i", blocks)] * len(model.shape.kv_cache_groups)
    return sequence


def check_kernels(model: TextModel) -> None:
    """Compares a few layers, so that rounding cannot build up. This also compiles all the kernels."""
    with checking("the decoder's kernels"):
        probe = shallow(model)
        groups = [replace(group, window=group.window and WINDOW) for group in probe.shape.kv_cache_groups]
        probe.shape = replace(probe.shape, kv_cache_groups=groups)
        compare_feed_forwards(probe)
        # Rounding can change a router's choice of experts, so whole steps are compared without them.
        for layer in probe.layers:
            layer.feed_forward = lambda x, context: x * 0.1
            if isinstance(layer, Gemma4Layer):
                layer.side_experts = None
        compare_steps(probe)
        if model.backend.device.type == "cuda":  # only a real GPU tunes separate kernels for long prefills
            compare_long_attention(probe)


def compare_feed_forwards(model: TextModel) -> None:
    plain = in_plain_torch(model)
    fast_context, plain_context = (ForwardContext(each.backend, each.ops, {}, {}) for each in (model, plain))
    for layer, tokens in product(model.layers, (3, max(STEPS[-1]))):
        x = noise(model.backend, tokens, model.shape.width)
        for feed_forward in filter(None, (layer.feed_forward, getattr(layer, "side_experts", None))):
            require_close(feed_forward(x, fast_context), feed_forward(x, plain_context))


def compare_steps(model: TextModel) -> None:
    shape, longest = model.shape, max(STEPS[-1])
    tables = np.random.default_rng(0).permutation(3 * blocks_for(longest)).reshape(3, -1)
    sequences = [dummy_sequence(model, *pair) for pair in zip(STEPS[-1], tables.tolist(), strict=True)]
    spans = [Span(5, "tile", 0, 30, bidirectional=True, grid=(5, 6) if shape.mrope else None)]
    sequences[0].embeddings = PromptEmbeddings(spans)
    image = model.embed(model.backend.upload(np.array(sequences[0].tokens[:30])))
    sequences[0].embeddings.tiles["tile"] = image.repeat(1, 1 + shape.deepstack).cpu()
    capacity = Capacity(longest, longest, 4, [tables.size] * len(shape.kv_cache_groups), state_slots=6)
    plain, fast = EagerForward(in_plain_torch(model), capacity), GraphForward(model, capacity)
    for cache in fast.eager.caches:
        for part in cache:
            part.fill_(torch.nan)  # so that reading a slot that was never written shows
    state_in = [NO_STATE] * 3
    for number, (starts, ends) in enumerate(pairwise(STEPS)):
        state_out = [1, 5, 2] if number % 2 else [4, 0, 3]
        parts = zip(sequences, starts, ends, state_in, state_out, strict=True)
        chunks = [Chunk(one, start, end, state_in=old, state_out=new) for one, start, end, old, new in parts]
        batch = build_batch(model, chunks)
        batch = replace(batch, logits_indices=np.arange(len(batch.embeddings)))
        got, expected = (fast if number else fast.eager).run(batch), plain.run(batch)
        require_close(model.compute_logits(got, None), plain.model.compute_logits(expected, None))
        for group, attention in shape.attention_by_group.items():
            compare_attention(model, attention, batch.attention[group], tables.size)
        compare_states(fast.eager, plain, state_out)
        state_in = state_out


def compare_attention(model: TextModel, shape: AttentionShape, batch: AttentionMetadata, blocks: int) -> None:
    """Compares attention on random inputs, since in real logits one missed key can pass for rounding."""
    from chiasm_core.compute.gpu.attention_plan import plan_for

    queries = noise(model.backend, len(batch.slot_mapping), shape.heads, shape.head_dim)
    keys, values = noise(model.backend, 2, blocks * BLOCK_TOKENS, shape.kv_heads, shape.head_dim)
    groups = make_groups(batch, model.backend.device)
    expected = attend_gathered(queries, (keys, values), groups, shape.scale)
    plan = plan_for(model.backend, shape.heads, shape.kv_heads, shape.head_dim)
    require_close(
        plan.attend(queries, keys, values, plan.upload(model.backend, batch), shape.scale), expected
    )
    if shape.indexer:
        selection = alternate_groups(model, shape.indexer.group_size, batch)
        expected = attend_gathered(queries, (keys, values), groups, shape.scale, selection)
        require_close(
            plan.attend_selected(model.backend, queries, keys, values, selection, shape.scale), expected
        )


def alternate_groups(model: TextModel, size: int, batch: AttentionMetadata) -> KeySelection:
    """A fixed selection for sparse attention, since rounding could change the one that an indexer makes."""
    finished, first = batch.key_ends[:, None].astype(np.int64) // size, np.arange(SELECTED_GROUPS + 1)
    latest = np.hstack([finished - 1 - 2 * first[:-1], finished])
    return KeySelection(
        model.backend.upload(np.where(finished > SELECTED_GROUPS, latest, first)), size, batch
    )


def compare_long_attention(model: TextModel) -> None:
    from chiasm_core.compute.gpu.attention_plan import LONG, dummy_metadata

    batch = dummy_metadata([(LONG // 4, LONG + LONG // 3), (3, LONG // 8)])
    for attention in model.shape.attention_by_group.values():
        compare_attention(model, attention, batch, batch.block_tables.size)


def compare_states(fast: EagerForward, plain: EagerForward, slots: list[int]) -> None:
    """Compares recurrent states directly: a layer that forgets quickly hides a wrong one in its logits."""
    for layer, cache, expected in zip(fast.model.shape.layers, fast.caches, plain.caches, strict=True):
        if isinstance(layer.mixer, DeltaNetShape):
            for got, wanted in zip(cache, expected, strict=True):
                require_close(got[slots].flatten(1).to(fast.model.backend.dtype), wanted[slots].flatten(1))


def check_sampler(model: TextModel) -> None:
    with checking("the sampler"):
        for token, expected in [pair for samplings in SAMPLINGS for pair in sample_twice(model, samplings)]:
            if isinstance(token, Exception):
                raise token
            if token.id != expected.id or abs((token.logprob or 0) - (expected.logprob or 0)) > 1e-3:
                raise ArithmeticError(f"it gave {token}, and should give {expected}.")


def sample_twice(
    model: TextModel, samplings: list[SamplingParams]
) -> Iterator[tuple[Token | Exception, Token]]:
    """Each row's token from the device's sampler, and from the host's."""
    logits = np.random.default_rng(0).normal(0, 3, (len(samplings), model.shape.vocabulary))
    on_host = torch.from_numpy(logits).to(model.backend.dtype)
    sequences = [Sequence(GenerateRequest("", [1], [], sampling, [2, 2, 3])) for sampling in samplings]
    tokens = sample_all(model.backend, model.backend.to_device(on_host), sequences)
    for token, row, sequence in zip(tokens, on_host.float().numpy(), sequences, strict=True):
        history = sequence.tokens, sequence.prompt_length
        yield token, sample(row, sequence.sampling, *history, None, count_tokens(*history, len(row)))


def check_graphs(model: TextModel, forward: GraphForward, capacity: Capacity) -> None:
    """Drops each CUDA graph whose replay differs from an eager run. It overwrites the KV cache."""
    for graph in list(forward.graphs):
        try:
            check_graph(model, graph, capacity)
        except CheckFailed as error:
            if forward.eager.all_reduce or model.backend.is_lost():  # all workers must pad a step alike
                raise SetupError(f"{error} --no-kernels selects plain torch, which is slower.") from error
            log.warning("%s Steps will run without it.", error)
            forward.graphs.remove(graph)


def last_blocks(layout: PageLayout, count: int) -> "list[array[int]]":
    """A block table for each KV cache group, in the last pages, whose addresses need the most bits."""
    pages = reversed(range(layout.count))
    return [array("i", islice(chain.from_iterable(map(x.blocks_of, pages)), count)) for x in layout.groups]


def check_graph(model: TextModel, graph: StepGraph, capacity: Capacity) -> None:
    with checking(f"the decoder's graph for {graph.size} tokens"):
        length = min(graph.size, capacity.context, min(capacity.pool_sizes) * BLOCK_TOKENS)
        sequence = dummy_sequence(model, length, list(range(blocks_for(length))))
        if capacity.pages:
            sequence.allocation.block_tables = last_blocks(capacity.pages, blocks_for(length))
        chunks = [Chunk(sequence, 0, length)]
        if isinstance(graph, DecodeGraph):  # each token of the prompt as one decode
            chunks = [Chunk(sequence, n, n + 1) for n in range(length)]
        graph.load(build_batch(model, chunks))
        require_close(graph.replay()[:length], graph.without_graph()[:length])
