"""Asks Chiasm and transformers the same prompts, and reports how far apart their answers are."""

import signal
import sys
from collections.abc import Sequence
from functools import partial

import torch
import transformers

from chiasm.launcher import say
from chiasm.verify import pooling
from chiasm.verify.comparison import compare, tolerance_for
from chiasm.verify.pooling_reference import PoolingReference
from chiasm.verify.prompts import Prompt, images_in, prompts
from chiasm.verify.reference import Inputs, Reference
from chiasm.verify.served import ANSWER_TOKENS, Answer, ask, serving
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.native_config import INTERNVL_CHAT
from chiasm_core.compute.backend import (
    Backend,
    auto_dtype,
    choose_backend,
    choose_device,
    warm_up_vector_math,
)
from chiasm_core.errors import SetupError
from chiasm_core.families import family_of
from chiasm_core.loader import open_checkpoint
from chiasm_core.settings import ServeSettings


def report(
    reference: Reference, backend: Backend, inputs: dict[str, Inputs], answers: Sequence[Answer]
) -> bool:
    """Prints the comparison, and returns whether the two agree."""
    cases = dict(zip(inputs, zip(inputs.values(), answers, strict=True), strict=True))
    lengths = {name: given["input_ids"].shape[1] for name, given in inputs.items()}
    same_length = [name for name, (_, answer) in cases.items() if answer.prompt_tokens == lengths[name]]
    found, drift = compare(reference, backend, [cases[name] for name in same_length])
    differences = dict.fromkeys(cases, torch.inf) | dict(zip(same_length, found, strict=True))
    for name, (_, answer) in cases.items():
        verdict = f"largest difference {differences[name]:.2e}"
        if name not in same_length:
            verdict = f"but the reference has {lengths[name]}"
        print(f"{name:<10} {answer.prompt_tokens:>6} prompt tokens, {verdict}")
    largest, tolerance = max(differences.values()), tolerance_for(drift)
    agree = largest <= tolerance
    own = "" if drift is None else f" Its own in {backend.dtype_name} differ by {drift:.2e}."
    print(
        f"{'PASSED' if agree else 'FAILED'}: log-probabilities differ from transformers' in float32 by at "
        f"most {largest:.2e}.{own} The tolerance in {backend.dtype_name} is {tolerance:.2g}."
    )
    print(*(f"Note: {note}" for note in reference.notes), sep="\n")
    return agree


def reference_inputs(reference: Reference | PoolingReference, asked: dict[str, Prompt]) -> dict[str, Inputs]:
    try:
        return {name: reference.inputs(prompt) for name, prompt in asked.items()}
    except Exception as error:
        raise SetupError(
            f"Nothing was compared, since the reference cannot prepare a prompt for "
            f"{reference.checkpoint.name} here: {error}"
        ) from error


def dtype_to_verify(checkpoint: Checkpoint, settings: ServeSettings) -> str:
    """Resolves --dtype auto, so that the server and the reference compute in the same dtype."""
    device = choose_device(settings.device)
    if settings.dtype != "auto" or device.type != "cpu":
        return settings.dtype
    if checkpoint.compression and checkpoint.compression.format != "fp8":
        say("Verifying in float32, since transformers has no int8 activations from which to set a tolerance.")
        return "float32"
    dtype = auto_dtype(device, settings.kernels, checkpoint.dtype)
    return dtype if dtype == "bfloat16" else "auto"


def verify(settings: ServeSettings) -> None:
    if settings.load_format == "dummy":
        raise SetupError("--load-format dummy cannot be verified: transformers would have other weights.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warm_up_vector_math()
    transformers.logging.disable_progress_bar()
    checkpoint = open_checkpoint(settings)
    if INTERNVL_CHAT in (checkpoint.description.get("architectures") or ()):
        raise SetupError(
            f"{checkpoint.name} cannot be verified: transformers reads InternVL's original releases only by "
            "running their code. Verify the -hf release."
        )
    settings = settings.model_copy(update={"dtype": dtype_to_verify(checkpoint, settings)})
    reference = (PoolingReference if checkpoint.pooling else Reference)(checkpoint, settings)
    asked = {name: x for name, x in prompts().items() if family_of(checkpoint).tower or not images_in(x)}
    inputs = reference_inputs(reference, asked)
    # The model's whole context may need more memory than its weights, so ask only for enough.
    enough = 2 * max(given["input_ids"].shape[1] for given in inputs.values()) + ANSWER_TOKENS
    context = settings.max_model_len or min(enough, checkpoint.context(None))
    with serving(settings, revision=checkpoint.commit, max_model_len=context) as port:
        if isinstance(reference, PoolingReference):
            outputs = [pooling.ask(port, prompt, reference) for prompt in asked.values()]
            conclude = partial(pooling.report, reference, inputs=inputs, outputs=outputs)
        else:
            answers = [ask(port, prompt, reference) for prompt in asked.values()]
            conclude = partial(report, reference, inputs=inputs, answers=answers)
    say("Running transformers.")
    backend = choose_backend(settings.device, settings.dtype, False, settings.threads)
    if not conclude(backend):
        sys.exit(1)
