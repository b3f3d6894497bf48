"""The engines alone, on random weights, beside transformers: python benchmarks/engine.py [SHAPE ...]

It runs from a bare checkout, and downloads nothing.
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_args

import numpy as np
import torch
import transformers
from torch import Tensor

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [
    str(ROOT / folder) for folder in ("", "shared", "services/llm_decoder", "services/vision_encoder")
]
# ruff: noqa: E402

from benchmarks.steps import step_rows
from chiasm_core.checkpoint import Checkpoint, Part, part_of, plain_name
from chiasm_core.checkpoint.compression import Format
from chiasm_core.checkpoint.stored import Stored
from chiasm_core.compute.backend import Backend, choose_backend
from chiasm_core.compute.gpu.download import Downloads
from chiasm_core.compute.weights import Weights, whole
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams, Span, Tile
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.startup.gpu_kernel_check import check_graphs, check_kernels, check_sampler
from chiasm_decoder.startup.pools import Limits
from chiasm_decoder.startup.sizing import size_capacity
from chiasm_encoder.towers import Encoder
from chiasm_encoder.towers.gpu_checks import record_and_check

SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
PROCESSOR = SimpleNamespace(
    do_rescale=True, rescale_factor=1 / 255, do_normalize=True, image_mean=[0.5] * 3, image_std=[0.5] * 3
)


def text(kind: str, *sizes: int, **more: Any) -> dict[str, Any]:
    names = [*SIZES, "num_key_value_heads", "head_dim", "vocab_size"]
    return {
        "model_type": kind,
        "max_position_embeddings": 8192,
        **dict(zip(names, sizes, strict=True)),
        **more,
    }


def vision(*sizes: int, **more: Any) -> dict[str, Any]:
    return dict(zip([*SIZES, "image_size", "patch_size"], sizes, strict=True), **more)


SHAPES: dict[str, Callable[[], Any]] = {
    "smolvlm": lambda: transformers.Idefics3Config(
        text_config=text("llama", 576, 1536, 30, 9, 3, 64, 49280),
        vision_config=vision(768, 3072, 12, 12, 512, 16),
        scale_factor=4,
        pad_token_id=0,
    ),
    "llava-next-7b": lambda: transformers.LlavaNextConfig(
        text_config=text("mistral", 4096, 14336, 32, 32, 8, 128, 32064, sliding_window=None),
        vision_config=vision(1024, 4096, 24, 16, 336, 14, model_type="clip_vision_model"),
    ),
    "gemma3-4b": lambda: transformers.Gemma3Config(
        text_config=text("gemma3_text", 2560, 10240, 34, 8, 4, 256, 262208, sliding_window=1024),
        vision_config=vision(1152, 4304, 27, 16, 896, 14, vision_use_head=False),
    ),
    "tiny": lambda: transformers.Idefics3Config(
        text_config=text("llama", 32, 64, 2, 2, 1, 16, 256),
        vision_config=vision(32, 64, 2, 2, 32, 4),
        pad_token_id=0,
    ),
}


class Borrowed(Weights):
    """The weights of transformers' model, in place of a checkpoint's files."""

    def __init__(
        self,
        reference: Any,
        checkpoint: Checkpoint,
        part: Part,
        backend: Backend,
        format: Format | None = None,
    ) -> None:
        self.checkpoint, self.backend = checkpoint, backend.for_quantization(format)
        self.arithmetic = self.backend.arithmetic(tower=part == "vision")
        self.quantization, self.shard, self.sizes = format, whole, {}
        self.tensors = {plain_name(n): x for n, x in reference.state_dict().items() if part_of(n) == part}
        if reference.lm_head.weight is reference.get_input_embeddings().weight:
            self.tensors.pop("text.lm_head.weight", None)
        self.left = {name: Stored(Path(), name, x.shape, "") for name, x in self.tensors.items()}

    def raw(self, name: str, shape: tuple[int, ...] | None = None, dtypes: object = ()) -> Tensor:
        return self.tensors[self.left.pop(name).name]  # type: ignore[no-any-return]


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The median, after one run that is not counted. Each piece of work ends by reading from the device."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def towers(reference: Any, encoder: Encoder, count: int, repeats: int) -> tuple[Tensor, float, float]:
    """One tile's rows, and both sides' tiles a second, from bytes on the host to rows on the host."""
    backend, side, model = encoder.backend, encoder.vision.image_size, reference.model
    pixels = np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)
    tiles = [Tile(side, side, tile.tobytes()) for tile in pixels]
    if backend.triton:
        record_and_check(encoder, (side, side), count)

    def theirs() -> Any:
        x = (torch.from_numpy(pixels).to(backend.device).permute(0, 3, 1, 2) / 127.5 - 1).to(backend.dtype)
        if hasattr(model, "connector"):
            return model.connector(model.vision_model(x).last_hidden_state).cpu()
        if reference.config.model_type == "gemma3":
            return model.multi_modal_projector(model.vision_tower(x).last_hidden_state).cpu()
        states = model.vision_tower(x, output_hidden_states=True).hidden_states
        return model.multi_modal_projector(states[reference.config.vision_feature_layer][:, 1:]).cpu()

    downloads = Downloads(backend) if backend.device.type == "cuda" else None

    def ours() -> list[Tensor]:
        return downloads.start(encoder(tiles))() if downloads else encoder(tiles)

    return ours()[0], count / seconds(ours, repeats), count / seconds(theirs, repeats)


def mixed(count: int, longest: int, vocabulary: int, rows: int, bidirectional: bool) -> list[GenerateRequest]:
    """Prompts of up to `longest` tokens of text, every other one after a tile, and answers of up to half."""
    random, requests = np.random.default_rng(0), []
    for index in range(count):
        spans = [Span(0, "tile", 0, rows, bidirectional)] * (index % 2)
        words, answer = random.integers(longest // 16, longest + 1, 2).tolist()
        prompt = random.integers(vocabulary, size=words + rows * len(spans)).tolist()
        requests.append(GenerateRequest("", prompt, spans, SamplingParams(max(1, answer // 2))))
    return requests


def serve(engine: Engine, requests: list[GenerateRequest], rows: Tensor) -> None:
    for request in requests:
        # A scope of its own, so that no run finds another's prefix in the cache.
        scope = f"{engine.scheduler.computed_tokens}:{len(engine.scheduler.waiting)}"
        sequence = Sequence(GenerateRequest(scope, request.prompt, request.spans, request.sampling))
        sequence.embeddings.tiles["tile"] = rows
        engine.scheduler.add(sequence)
    while engine.busy:
        for _, update in engine.step():
            if update.finish not in (None, "length"):
                raise RuntimeError(f"A request ended with {update}.")


def generate(reference: Any, requests: list[GenerateRequest]) -> None:
    """One padded batch, which runs until its longest answer is done. A tile's rows cost what tokens do."""
    prompts = [torch.tensor(request.prompt) for request in requests]
    ids = torch.nn.utils.rnn.pad_sequence(prompts, True, -1, "left").to(reference.device)
    most = max(request.sampling.max_tokens for request in requests)
    options = {"max_new_tokens": most, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    whole = reference.generate(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), **options).cpu()
    if (made := whole.shape[1] - ids.shape[1]) != most:
        raise RuntimeError(f"transformers made {made} tokens of {most}.")


def bytes_a_token(model: TextModel) -> int:
    """The matrices that one step reads. The few keys of a short prompt are left out."""
    parts = [(layer.mixer, layer.feed_forward) for layer in model.layers]
    layers = [x for attention, mlp in parts for x in (attention.qkv, attention.out, mlp.gate_up, mlp.down)]
    return sum(layer.weight.nbytes for layer in [*layers, model.head])


@torch.inference_mode()
def measure(name: str, backend: Backend, options: argparse.Namespace, folder: str) -> list[str]:
    """Prints its rows of the first table, and returns those of the second."""
    config, longest, repeats = SHAPES[name](), options.tokens, options.repeats
    config.save_pretrained(folder)
    checkpoint = Checkpoint(name, Path(folder), "random", "")
    torch.manual_seed(0)
    with backend.device:
        reference = transformers.AutoModelForImageTextToText.from_config(config, dtype=backend.dtype).eval()
    for parameter in reference.parameters():
        if parameter.dim() > 1 and not parameter.any():  # Gemma 3's projector starts as zeros
            parameter.normal_(std=0.02)

    def load(format: Format | None) -> TextModel:
        return TextModel(read_architecture(config), Borrowed(reference, checkpoint, "text", backend, format))

    steps = [f"| {name} | {row} |" for row in step_rows(load, backend, options)]

    def report(work: str, ours: float, theirs: float, target: str = "") -> None:
        print(
            f"| {name} | {work} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}x | {target} |", flush=True
        )

    geometry: Any = SimpleNamespace(processor=PROCESSOR)
    encoder = Encoder(
        checkpoint, geometry, backend, weights=Borrowed(reference, checkpoint, "vision", backend)
    )
    rows, *rates = towers(reference, encoder, options.tiles, 5 * repeats)
    report(f"tower, {options.tiles} tiles a batch, tiles/s", rates[0], rates[1], "1.5x")

    model = load(None)
    if backend.triton:
        check_kernels(model)
        check_sampler(model)
    # Half of the memory is left for transformers' cache.
    context, room = len(rows) + 2 * longest, backend.free_memory() // 2
    engine = Engine(model, size_capacity(model, Limits(context, True, options.requests), room))
    if backend.triton:
        check_graphs(model, engine.runner.forward, engine.capacity)

    def times(requests: list[GenerateRequest]) -> np.ndarray:
        sides = lambda: serve(engine, requests, rows), lambda: generate(reference, requests)
        return np.array([seconds(side, repeats) for side in sides])

    # The difference between a long answer and a one-token answer leaves out the prompt.
    short, long = (
        times([GenerateRequest("", [1] * 16, [], SamplingParams(n))]) for n in (1, 1 + longest // 2)
    )
    ours, theirs = longest // 2 / (long - short)
    report("one stream, tokens/s", ours, theirs)
    if options.bandwidth:
        share = 100 * bytes_a_token(model) / (options.bandwidth * 1e9)
        target = "70 for Chiasm" if name == "llava-next-7b" else ""
        report(f"one stream, % of {options.bandwidth:.0f} GB/s", ours * share, theirs * share, target)
    requests = mixed(
        options.requests, longest, model.shape.vocabulary, len(rows), config.model_type == "gemma3"
    )
    ours, theirs = sum(request.sampling.max_tokens for request in requests) / times(requests)
    report(f"{len(requests)} mixed requests, tokens/s", ours, theirs, "10x")
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES)[:-1], help=f"of {', '.join(SHAPES)}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--no-kernels", action="store_true", help="plain torch")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=512, help="the most text in a prompt; at least 16")
    parser.add_argument("--tiles", type=int, default=4)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 16, 32, 64, 128, 256])
    parser.add_argument("--context", type=int, default=1000, help="of each sequence in those batches")
    parser.add_argument("--prompts", type=int, nargs="+", default=[64, 512, 2048, 8000])
    parser.add_argument("--quantization", nargs="*", choices=get_args(Format), default=get_args(Format))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--bandwidth", type=float, help="GB/s; by default the GPU's rated figure")
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(SHAPES):
        parser.error(f"there is no shape {', '.join(unknown)}")
    transformers.logging.set_verbosity_error()
    backend = choose_backend(options.device, kernels=not options.no_kernels, threads=torch.get_num_threads())
    if backend.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(backend.device)
        # The clock is in kHz and the bus in bits, with two transfers a cycle.
        options.bandwidth = options.bandwidth or 2 * gpu.memory_clock_rate * gpu.memory_bus_width / 8e6
        print(gpu.name)
    print(f"{backend}; torch {torch.__version__}; transformers {transformers.__version__}\n")
    print("| Shape | Work | Chiasm | transformers | Ratio | Target on an H100 |\n|---|---|---|---|---|---|")
    steps = []
    for name in options.shapes:
        with tempfile.TemporaryDirectory() as folder:
            steps += measure(name, backend, options, folder)
        gc.collect()
        torch.cuda.empty_cache()
    print("\n| Shape | Step | Weights | ms | Speed against unquantised | Target |\n|---|---|---|---|---|---|")
    print(*steps, sep="\n")


if __name__ == "__main__":
    main()
