"""Says whether a model is supported, and what it needs, without fetching its weights."""

import json

from chiasm.inspection.memory import MemoryPlan, machine_of
from chiasm.inspection.options import InspectSettings
from chiasm.inspection.pictures import describe_picture, size_of
from chiasm_core.checkpoint import text_config_of
from chiasm_core.families import family_of, load_geometry
from chiasm_core.loader import missing_parts, open_checkpoint, with_stand_ins
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.shapes import Architecture, DeltaNetShape, ExpertsShape
from chiasm_decoder.parallel.sizes import check_divides
from chiasm_gateway.prompt.prompter import Prompter, load_prompter


def describe_text_model(shape: Architecture) -> str:
    features = [f"{len(shape.layers)} layers of width {shape.width:,}"]
    if windows := sorted({group.window for group in shape.kv_cache_groups if group.window}):
        features.append(f"a sliding window of {windows[0]:,}")
    if recurrent := sum(isinstance(layer.mixer, DeltaNetShape) for layer in shape.layers):
        features.append(f"{recurrent} recurrent")
    if sharing := sum(bool(layer.shares_kv) for layer in shape.layers):
        features.append(f"{sharing} that share another's KV")
    parts = (part for layer in shape.layers for part in (layer.feed_forward, layer.side_experts))
    if experts := next((part for part in parts if isinstance(part, ExpertsShape)), None):
        features.append(f"{experts.chosen} of {experts.count} experts for each token")
    named = {
        "M-RoPE": shape.mrope,
        "deepstack": shape.deepstack,
        "per-layer embeddings": shape.per_layer_inputs,
    }
    return ", ".join(features + [name for name, present in named.items() if present])


def describe_answers(prompter: Prompter) -> str:
    tools = "tools in its own syntax" if prompter.tool_format.native else "tools through a prompt"
    return f"structured output, {tools}{', reasoning' if prompter.reasoning_markers else ''}"


def inspect(settings: InspectSettings) -> None:
    """Prints the report. An unsupported model raises the same error as in `chiasm serve`."""
    sizes = [size_of(picture, settings) for picture in settings.image]
    checkpoint = open_checkpoint(settings)
    if missing := missing_parts(checkpoint):
        checkpoint = with_stand_ins(checkpoint)
    shape = read_architecture(checkpoint.config)
    check_divides(
        text_config_of(checkpoint.config), settings.tensor_parallel_size, settings.pipeline_parallel_size
    )
    machine = machine_of(checkpoint, settings, settings.memory)
    plan = MemoryPlan(checkpoint, settings, machine)
    if settings.json:
        print(json.dumps(plan.summary()))
        return
    geometry = load_geometry(checkpoint, settings.mm_processor_kwargs | plan.image_bound)
    prompter = load_prompter(checkpoint, geometry, settings.chat_template)

    compression = checkpoint.compression
    stored = f", quantised by {compression.method} to {compression.format}" if compression else ""
    lines = {
        "Model": f"{checkpoint.name} is supported: {checkpoint.model_type}{stored}",
        "Text": describe_text_model(shape),
        "Answers": describe_answers(prompter),
        "On": str(machine),
        **plan.describe(),
    }
    if missing:
        lines["Missing"] = (
            f"its {' and '.join(missing)}, so these lines rest on stand-ins. "
            "`chiasm serve` needs what is missing, or --load-format dummy."
        )
    token_bytes = shape.embedding_width * machine.backend.dtype.itemsize
    for size in sizes if family_of(checkpoint).tower else ():
        lines["{}x{}".format(*size)] = describe_picture(size, geometry, prompter, token_bytes, settings)
    for label, text in lines.items():
        print(f"{label:<10} {text}")
