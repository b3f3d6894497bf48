"""Starts the services on a simulated GPU, and takes them through every kind of step."""

from dataclasses import dataclass

import torch

from chiasm_core.compute.gpu.download import Downloads
from chiasm_core.loader import open_checkpoint
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams, Span, Tile
from chiasm_core.settings import ServeSettings
from chiasm_decoder.scheduling.sequence import Sequence
from chiasm_decoder.startup.loading import load_engine
from chiasm_encoder.loading import load_towers
from tests.support.tiny import save_config


@dataclass
class Services:
    towers: object
    engine: object
    encoder_bytes: int  # that the encoder had reserved when the decoder started


def settings_for(config, folder, **flags):
    flags = {"load_format": "dummy", "device": "cuda", "dtype": "auto", "threads": 1} | flags
    return ServeSettings(model=save_config(config, folder), **flags)


def start(gpu, settings):
    """Starts an encoder and then a decoder, as `chiasm serve` does."""
    towers, encoder_bytes = load_towers(settings), gpu.memory.reserved
    gpu.new_process()
    engine = load_engine(open_checkpoint(settings), settings)
    gpu.start_serving()
    return Services(towers, engine, encoder_bytes)


def encode(towers, *batches):
    """Runs batches of images of the given sizes through the tower, and downloads their embeddings."""
    for sizes in batches:
        tiles = [tile for size in sizes for tile in towers.geometry.plan(size, "auto", None).tiles]
        embeddings = towers.encoders[""]([Tile(*size, bytes(3 * size[0] * size[1])) for size in tiles])
        Downloads(towers.backend).start(embeddings)()


SAMPLINGS = [
    {},
    {"temperature": 1, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
    {"temperature": 0.7, "top_p": 0.9, "top_logprobs": 5, "logit_bias": {3: 1.0}},
    {"temperature": 1, "min_p": 0.05, "min_tokens": 2, "stop_tokens": [7]},
]


def request(model, number, length, max_tokens):
    """Requests differ in their tokens and sampling, and every third has an image."""
    shape, has_image = model.shape, number % 3 == 0 and length > 40
    spans = [Span(5, "tile", 0, 30, not shape.mrope, (5, 6) if shape.mrope else None)] * has_image
    sampling = SamplingParams(max_tokens, **SAMPLINGS[number % len(SAMPLINGS)])
    sequence = Sequence(GenerateRequest("", [10 + number] * length, spans, sampling))
    if has_image:
        sequence.embeddings.tiles["tile"] = torch.zeros(30, shape.embedding_width, dtype=model.backend.dtype)
    return sequence


def generate(engine, lengths, max_tokens=3, first=0):
    """Runs prompts of the given lengths together, and asserts that each is answered in full."""
    sequences = [
        request(engine.model, number, length, max_tokens) for number, length in enumerate(lengths, first)
    ]
    for sequence in sequences:
        engine.scheduler.add(sequence)
    errors = None
    while engine.busy:
        assert not (engine.idle and errors is not None), "the scheduler is stuck"
        errors = [output.error for _, output in engine.step() if output.error]
        assert not errors, errors[0]
    assert [len(each.tokens) for each in sequences] == [length + max_tokens for length in lengths]


def serve_a_mixed_load(services):
    encode(services.towers, [(640, 480)], [(1920, 1080)], [(300, 200), (777, 333)], [(500, 500)] * 2)
    loads = [[1], [17], [300, 2, 64], [513], [1024], [5000, 33], [700, *[45] * 70], [16] * 33]
    for number, lengths in enumerate(loads):
        generate(services.engine, lengths, first=100 * number)
