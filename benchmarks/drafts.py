"""What drafts gain and cost, in the engine thread's own steps. See docs/speculation.md.

python -m benchmarks.drafts pages FILE.pdf ...    decoding a page of each PDF, with its text layer and without
python -m benchmarks.drafts cost                  free text, which drafts do not help, at several batch sizes
python -m benchmarks.drafts lengths               one step's cost for each length of draft
"""

import argparse
import statistics
import time
from base64 import b64encode
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import pypdfium2

from chiasm import LLM
from chiasm_core.checkpoint.tokenizer import load_tokenizer
from chiasm_core.loader import open_checkpoint
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.runner import head_drafter
from chiasm_decoder.scheduling.scheduler import Outputs
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.startup.loading import load_engine

DOCLING, SMOLVLM = "ibm-granite/granite-docling-258M", "HuggingFaceTB/SmolVLM-256M-Instruct"
Clock = Callable[[], float]


def set_speculate(engine: Engine, tokens: int) -> None:
    engine.scheduler.drafts.capacity = replace(engine.capacity, speculate=tokens)


def pages(options: argparse.Namespace, settings: dict[str, Any], clock: Clock) -> None:
    """Reads each file's middle page twice. Only the steps after the first token are timed."""
    engines: list[Engine] = []
    times: list[float] = []
    answer: list[int] = []
    step = Engine.step

    def timed_step(engine: Engine) -> Outputs:
        engines[:], started, is_decoding = [engine], clock(), bool(answer)
        outputs = step(engine)
        times.extend([clock() - started] * (is_decoding and bool(outputs)))
        answer.extend(token.id for _, output in outputs for token in output.tokens)
        return outputs

    Engine.step = timed_step  # type: ignore[method-assign, assignment]
    totals = [0.0, 0.0]
    with LLM(options.model or DOCLING, **settings) as llm:
        llm.chat("Hello", max_tokens=2)
        for path in options.files:
            file = {"file_data": f"data:application/pdf;base64,{b64encode(path.read_bytes()).decode()}"}
            part = {"type": "file", "file": file | {"pages": [(len(pypdfium2.PdfDocument(path)) + 1) // 2]}}
            message = {"role": "user", "content": [part, "Convert this page to docling."]}
            runs = []
            for speculate in (engines[0].capacity.speculate, 0):
                set_speculate(engines[0], speculate)
                del times[:], answer[:]
                llm.chat([message], max_tokens=options.tokens, temperature=0)
                runs.append((list(answer), len(times), sum(times)))
            (tokens, steps, drafted), (expected, _, plain) = runs
            assert tokens == expected, f"Drafts changed the answer to {path}."
            totals = [totals[0] + plain, totals[1] + drafted]
            print(
                f"{path.name}: {len(tokens)} tokens, {(len(tokens) - 1) / steps:.2f} a step, "
                f"{plain:.2f} s without drafts and {drafted:.2f} s with, {plain / drafted:.2f}x",
                flush=True,
            )
    print(f"All pages, with the same tokens: {totals[0] / totals[1]:.2f}x")


def timed(engine: Engine, clock: Clock) -> float:
    started = clock()
    engine.step()
    return clock() - started


def cost(options: argparse.Namespace, settings: dict[str, Any], clock: Clock) -> None:
    """Two engines over one model take steps in turn, so that both meet the same noise."""
    drafting = load(options, settings)
    plain = Engine(drafting.model, replace(drafting.capacity, speculate=0))
    tokenizer = load_tokenizer(open_checkpoint(DecoderSettings(model=options.model or SMOLVLM)).folder)
    prompt = tokenizer.encode("User: Tell me a long story about a lighthouse.\nAssistant:")
    for size in (1, 4, 16, 48):
        seconds, before = dict.fromkeys((drafting, plain), 0.0), drafting.scheduler.draft_tokens
        for engine, seed in product(seconds, range(size)):
            sampling = SamplingParams(options.tokens // (1 + size // 16), temperature=1, seed=seed)
            engine.scheduler.add(Sequence(GenerateRequest("", prompt, [], sampling)))
        while busy := [engine for engine in seconds if engine.busy]:
            for engine in busy:
                seconds[engine] += timed(engine, clock)
        ratio, drafted = seconds[drafting] / seconds[plain], drafting.scheduler.draft_tokens - before
        print(
            f"{size} at once: {ratio:.3f}x the time of --speculate 0, with {drafted} draft tokens", flush=True
        )


def lengths(options: argparse.Namespace, settings: dict[str, Any], clock: Clock) -> None:
    """Every draft is rejected, which is the worst case. With --draft-head, the head makes them."""
    loaded = load(options, settings)
    head_drafter.HEAD_COST = -1
    engines = {}
    for length in (0, 1, 2, 3, 4, 8, 16):
        model, has_head = copy(loaded.model), bool(length and options.draft_head)
        model.draft_head = model.draft_head if has_head else None
        engines[length] = engine = Engine(
            model, replace(loaded.capacity, speculate=length, draft_head=has_head)
        )
        sequence = Sequence(
            GenerateRequest("", list(range(10, 138)) * 4, [], SamplingParams(200, temperature=9))
        )
        engine.scheduler.add(sequence)
        while engine.busy and len(sequence.tokens) == sequence.prompt_length:
            engine.step()
        assert engine.busy, "The prompt failed."
        if not has_head:
            sequence.head_draft = [1] * length
    times = [{length: timed(engine, clock) for length, engine in engines.items()} for _ in range(15)]
    medians = {length: statistics.median(each[length] for each in times) for length in engines}
    for length, median in medians.items():
        print(f"{length} draft tokens: {1000 * median:.1f} ms a step, {median / medians[0]:.2f}x")


def load(options: argparse.Namespace, settings: dict[str, Any]) -> Engine:
    chosen = DecoderSettings(model=options.model or SMOLVLM, **settings)
    return load_engine(open_checkpoint(chosen), chosen)


def main() -> None:
    parts = {"pages": pages, "cost": cost, "lengths": lengths}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--tokens", type=int, default=500, help="the most for each answer")
    parser.add_argument("--cpu-time", action="store_true", help="use one thread, and count its CPU time")
    flags = ("quantization", "dtype", "draft_head", "load_format")
    for flag in flags:
        parser.add_argument(f"--{flag.replace('_', '-')}")
    options = parser.parse_args()
    settings = {flag: value for flag in flags if (value := getattr(options, flag))} | {"max_model_len": 4096}
    clock = time.thread_time if options.cpu_time else time.perf_counter
    parts[options.part](options, settings | ({"threads": 1} if options.cpu_time else {}), clock)


if __name__ == "__main__":
    main()
