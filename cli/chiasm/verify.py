"""`chiasm verify`: the served model's log-probabilities against transformers'."""

import base64
import contextlib
import http.client
import io
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from torch import Tensor

from chiasm.child import Child
from chiasm.flags import as_environment
from chiasm.launcher import LOOPBACK, free_ports, readiness, say
from chiasm_core import mistral_format
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import Backend, choose_backend
from chiasm_core.errors import SetupError
from chiasm_core.families import family_of, load_geometry
from chiasm_core.settings import ServeSettings
from chiasm_gateway.prompt.prompter import load_prompter
from chiasm_gateway.prompt.template import find_template

ANSWER_TOKENS = 8
RANKS = 5
# In 16 bits, two correct implementations part by several units in a logit's last place.
TOLERANCES = {"float32": 1e-3, "float16": 0.1, "bfloat16": 0.5}

Prompt = list[str | Image.Image]  # a user's turn
Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Answer:
    prompt_tokens: int
    tokens: list[int]
    logprobs: Tensor  # [tokens, 1 + RANKS]: the token's own, then the highest


def draw(width: int, height: int, colour: str) -> Image.Image:
    """A disc and a roof on a gradient, with no symmetry that could hide a swapped axis."""
    image = Image.linear_gradient("L").resize((width, height)).convert("RGB")
    pen = ImageDraw.Draw(image)
    pen.circle((0.3 * width, 0.35 * height), min(width, height) / 4, colour)
    pen.polygon([(0.5 * width, 0.9 * height), (0.7 * width, 0.5 * height), (width, 0.9 * height)], "gold")
    return image


def prompts() -> dict[str, Prompt]:
    return {
        "text": ["What is a lighthouse for?"],
        "one image": [draw(640, 400, "crimson"), "What shapes do you see?"],
        "two images": [draw(130, 450, "teal"), "and", draw(500, 90, "navy"), "How do they differ?"],
    }


def images_in(prompt: Prompt) -> list[Image.Image]:
    return [part for part in prompt if not isinstance(part, str)]


class Reference:
    """The model as transformers runs it. `notes` say where this is less than that."""

    def __init__(self, checkpoint: Checkpoint, settings: ServeSettings) -> None:
        self.checkpoint = checkpoint
        self.overrides = settings.mm_processor_kwargs
        self.template = settings.chat_template and find_template(checkpoint, settings.chat_template, None)
        self.geometry = load_geometry(checkpoint, self.overrides)
        self.prompter = load_prompter(checkpoint, self.geometry, settings.chat_template)
        self.notes = ["The API gives no prompt ids: their number is compared, and their effect."]
        if settings.max_tiles:
            self.notes.append("--max-tiles was left off, since transformers has nothing like it.")
        if checkpoint.mistral_weights:
            self.notes.append(
                "transformers cannot read Mistral's format, so it was given the config and the weights as "
                "Chiasm converts them. That conversion is not checked."
            )
        if checkpoint.mistral_prompts:
            self.notes.append(
                "Ids and pixels are mistral_common's, the pixels rounded to bytes as a tile's are."
            )
            self.inputs = self._from_mistral_common
        elif family_of(checkpoint) == "pixtral":
            self.notes.append("PixtralProcessor needs torchvision, so its Pillow image processor stood in.")
            self.inputs = self._from_pixtrals_parts
        else:
            self.inputs = self._from_processor

    def _text(self, owner: Any, prompt: Prompt, template: str | None) -> str:
        content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in prompt]
        messages = [{"role": "user", "content": content}]
        return str(
            owner.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=True, tokenize=False
            )
        )

    def _from_processor(self, prompt: Prompt) -> Inputs:
        processor = transformers.AutoProcessor.from_pretrained(
            self.checkpoint.folder, trust_remote_code=False
        )
        # Where torchvision is installed, the default resizes a little differently from Pillow.
        processor.image_processor = type(self.geometry.processor).from_pretrained(self.checkpoint.folder)
        text, bos = self._text(processor, prompt, self.template), processor.tokenizer.bos_token
        inputs = processor(
            text=text,
            images=[images] if (images := images_in(prompt)) else None,
            add_special_tokens=not (bos and text.startswith(bos)),
            return_tensors="pt",
            **self.overrides,
        )
        return dict(inputs)

    def _from_pixtrals_parts(self, prompt: Prompt) -> Inputs:
        folder, config = self.checkpoint.folder, self.checkpoint.config
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False
        )
        template = self.template or find_template(self.checkpoint, None, tokenizer.chat_template)
        text, *rest = self._text(tokenizer, prompt, template).split("[IMG]")
        inputs: Inputs = {}
        if images := images_in(prompt):
            step = config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)
            processor = transformers.PixtralImageProcessorPil.from_pretrained(folder)
            inputs |= processor(images, patch_size=step, return_tensors="pt", **self.overrides)
            for (rows, columns), after in zip((inputs["image_sizes"] // step).tolist(), rest, strict=True):
                text += "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]" + after
        ids = tokenizer.encode(text, add_special_tokens=not text.startswith(tokenizer.bos_token))
        return inputs | {"input_ids": torch.tensor([ids])}

    def _from_mistral_common(self, prompt: Prompt) -> Inputs:
        from mistral_common.protocol.instruct.chunk import ImageChunk, TextChunk
        from mistral_common.protocol.instruct.messages import UserMessage
        from mistral_common.protocol.instruct.request import ChatCompletionRequest
        from mistral_common.tokens.tokenizers.image import DATASET_MEAN, DATASET_STD
        from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

        chat: Any = MistralTokenizer.from_file(self.checkpoint.folder / "tekken.json")
        if "size" in self.overrides:
            settings = chat.instruct_tokenizer.image_encoder.image_config
            settings.max_image_size = self.overrides["size"]["longest_edge"]
        chunks: Any = [TextChunk(text=p) if isinstance(p, str) else ImageChunk(image=p) for p in prompt]
        encoded = chat.encode_chat_completion(ChatCompletionRequest(messages=[UserMessage(content=chunks)]))
        inputs = {"input_ids": torch.tensor([encoded.tokens])}
        if encoded.images:
            mean, std = (np.reshape(values, (3, 1, 1)) for values in (DATASET_MEAN, DATASET_STD))
            levels = [((image * std + mean) * 255).round().clip(0, 255) for image in encoded.images]
            images = [torch.tensor((level / 255 - mean) / std).float() for level in levels]
            inputs["image_sizes"] = torch.tensor([image.shape[1:] for image in images])
            height, width = inputs["image_sizes"].amax(0).tolist()
            padded = [F.pad(i, (0, width - i.shape[2], 0, height - i.shape[1])) for i in images]
            inputs["pixel_values"] = torch.stack(padded)
        return inputs

    def load(self, backend: Backend) -> Any:
        checkpoint, auto = self.checkpoint, transformers.AutoModelForImageTextToText
        if not checkpoint.mistral_weights:
            return auto.from_pretrained(checkpoint.folder, dtype=backend.dtype).to(backend.device)
        config = checkpoint.config
        weights = {
            checkpoint.transformers_name(name): mistral_format.transformers_weight(name, weight, config)
            for file in {*checkpoint.weight_files("text"), *checkpoint.weight_files("vision")}
            for name, weight in load_file(file).items()
        }
        kind = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        model = kind.from_pretrained(None, config=config, state_dict=weights, dtype=backend.dtype)
        return model.to(backend.device)


@torch.inference_mode()
def difference(model: Any, inputs: Inputs, answer: Answer) -> float:
    """The largest, with the model fed the served answer, so that one close call does not part the two."""
    tail = torch.tensor([answer.tokens[:-1]])
    endings = {"input_ids": tail, "attention_mask": torch.ones_like(tail)}
    endings |= dict.fromkeys(["token_type_ids", "mm_token_type_ids"], torch.zeros_like(tail))
    inputs = inputs | {name: torch.cat([inputs[name], endings[name]], 1) for name in endings.keys() & inputs}
    placed = {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
    }
    count = len(answer.tokens)
    logprobs = model(**placed, logits_to_keep=count).logits[0, -count:].float().log_softmax(-1).cpu()
    own = logprobs.gather(1, torch.tensor(answer.tokens)[:, None])
    expected = torch.cat([own, logprobs.topk(RANKS).values], 1)
    return float((answer.logprobs - expected).abs().nan_to_num(torch.inf, torch.inf).max())


def ask(port: int, prompt: Prompt, reference: Reference) -> Answer:
    def part(item: str | Image.Image) -> dict[str, Any]:
        if isinstance(item, str):
            return {"type": "text", "text": item}
        item.save(file := io.BytesIO(), "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    # The API spells tokens, so the answer is kept to one id for each spelling, and to no control token.
    prompter, vocabulary = reference.prompter, range(reference.checkpoint.config.text_config.vocab_size)
    ids = {prompter.bytes_of(token): token for token in vocabulary if not prompter.is_control(token)}
    body = {
        "messages": [{"role": "user", "content": [part(item) for item in prompt]}],
        "max_tokens": ANSWER_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": RANKS,
        "logit_bias": dict.fromkeys(set(vocabulary) - set(ids.values()), -100),
    }
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port)) as connection:
        try:
            connection.request(
                "POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"}
            )
            reply = json.load(connection.getresponse())
        except (OSError, http.client.HTTPException) as error:
            raise SetupError(f"The server did not answer: {error}") from error
    if "error" in reply:
        raise SetupError(f"The server refused a prompt: {reply['error']['message']}")
    entries = reply["choices"][0]["logprobs"]["content"]
    return Answer(
        reply["usage"]["prompt_tokens"],
        [ids[bytes(entry["bytes"])] for entry in entries],
        torch.tensor([[top["logprob"] for top in [entry, *entry["top_logprobs"]]] for entry in entries]),
    )


@contextlib.contextmanager
def serving(settings: ServeSettings, **changes: Any) -> Iterator[int]:
    """The port of a `chiasm serve` of our own, which has ended by the time this does."""
    [port] = free_ports(1)
    # Without Redis, since rows that another server left there would stand in for the tower's.
    changes |= {"host": LOOPBACK, "port": port, "api_key": [], "redis_url": None, "max_tiles": None}
    # Its welcome goes with its log, to keep it out of the report.
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        server = Child("serve", as_environment(settings, ServeSettings, **changes))
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
    try:
        while not readiness(LOOPBACK, port):
            if not server.running:
                raise SetupError(server.last_words())
            time.sleep(0.2)
        yield port
    finally:
        server.ask_to_stop()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.process.wait(settings.drain_seconds + 30)
        server.kill()


def report(
    reference: Reference, backend: Backend, inputs: dict[str, Inputs], answers: Sequence[Answer]
) -> bool:
    """Prints the comparison, and returns whether the two agree."""
    try:
        model = reference.load(backend)
    except Exception as error:
        raise SetupError(
            f"Nothing was compared, since transformers cannot load the model: {error}"
        ) from error
    differences = []
    for (name, given), answer in zip(inputs.items(), answers, strict=True):
        if (length := given["input_ids"].shape[1]) == answer.prompt_tokens:
            differences.append(difference(model, given, answer))
            verdict = f"largest difference {differences[-1]:.2e}"
        else:
            differences.append(torch.inf)
            verdict = f"but the reference has {length}"
        print(f"{name:<10} {answer.prompt_tokens:>6} prompt tokens, {verdict}")
    tolerance = TOLERANCES[backend.dtype_name]
    agree = max(differences) <= tolerance
    print(
        f"{'PASSED' if agree else 'FAILED'}: log-probabilities differ from transformers' by at most "
        f"{max(differences):.2e}. The tolerance in {backend.dtype_name} is {tolerance}."
    )
    print(*(f"Note: {note}" for note in reference.notes), sep="\n")
    return agree


def reference_inputs(reference: Reference) -> dict[str, Inputs]:
    try:
        return {name: reference.inputs(prompt) for name, prompt in prompts().items()}
    except Exception as error:
        raise SetupError(
            f"Nothing was compared, since the reference cannot prepare a prompt for "
            f"{reference.checkpoint.name} here: {error}"
        ) from error


def verify(settings: ServeSettings) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    transformers.logging.disable_progress_bar()
    checkpoint = Checkpoint.open(settings.model, settings.revision)
    reference = Reference(checkpoint, settings)
    inputs = reference_inputs(reference)
    # The model's whole context may need more memory than its weights, and these prompts do not.
    enough = 2 * max(given["input_ids"].shape[1] for given in inputs.values()) + ANSWER_TOKENS
    context = settings.max_model_len or min(enough, checkpoint.context(None))
    with serving(settings, revision=checkpoint.commit, max_model_len=context) as port:
        answers = [ask(port, prompt, reference) for prompt in prompts().values()]
    say("Running transformers.")
    if not report(
        reference, choose_backend(settings.device, settings.dtype, False, settings.threads), inputs, answers
    ):
        sys.exit(1)
