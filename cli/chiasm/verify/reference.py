"""The reference for `chiasm verify`: transformers' own inputs and model for a checkpoint."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import Tensor

from chiasm.verify.processors import load_processor
from chiasm.verify.prompts import Prompt, images_in
from chiasm_core.checkpoint import Checkpoint, mistral_format
from chiasm_core.checkpoint.tokenizer import load_tokenizer
from chiasm_core.compute.backend import Backend
from chiasm_core.families import family_of, load_geometry
from chiasm_core.families.pixtral import PixtralGeometry
from chiasm_core.families.qwen import QwenGeometry
from chiasm_core.settings import ServeSettings
from chiasm_gateway.prompt.prompter import load_prompter
from chiasm_gateway.prompt.template import find_template

Inputs = dict[str, Tensor]


class Reference:
    """The model as transformers runs it. `notes` tell the user where the reference departs from that."""

    def __init__(self, checkpoint: Checkpoint, settings: ServeSettings) -> None:
        self.checkpoint = checkpoint
        self.overrides = settings.mm_processor_kwargs
        self.template = settings.chat_template and find_template(checkpoint, settings.chat_template, None)
        self.geometry = load_geometry(checkpoint, self.overrides)
        self.prompter = load_prompter(checkpoint, self.geometry, settings.chat_template)
        self.notes = ["The API gives no prompt ids: their number is compared, and their effect."]
        if isinstance(geometry := self.geometry, QwenGeometry):  # a processor call takes only `size`
            self.overrides = {"size": {"shortest_edge": geometry.min_area, "longest_edge": geometry.max_area}}
        if checkpoint.model_type == "gemma4_unified":
            self.notes.append("Its image processor needs torchvision, so Gemma 4's Pillow one stood in.")
        if settings.max_tiles:
            self.notes.append("--max-tiles was left off, since transformers has nothing like it.")
        if checkpoint.mistral_weights:
            self.notes.append(
                "transformers cannot read Mistral's format, so it was given the config and the weights as "
                "Chiasm converts them. That conversion is not checked."
            )
        if not family_of(checkpoint).tower:
            self.inputs = self._from_tokenizer
        elif checkpoint.mistral_prompts:
            self.notes.append(
                "Ids and pixels are mistral_common's, the pixels rounded to bytes as a tile's are."
            )
            self.inputs = self._from_mistral_common
        elif isinstance(geometry, PixtralGeometry):
            self.notes.append("PixtralProcessor needs torchvision, so its Pillow image processor stood in.")
            self.inputs = self._from_pixtrals_parts
        else:
            self.inputs = self._from_processor

    def _text(self, owner: Any, prompt: Prompt, template: str | None) -> str:
        content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in prompt]
        messages = [{"role": "user", "content": content}]
        options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
        return str(owner.apply_chat_template(messages, **options))

    def _from_tokenizer(self, prompt: Prompt) -> Inputs:
        messages = [{"role": "user", "content": "".join(map(str, prompt))}]
        options = {"chat_template": self.template, "add_generation_prompt": True, "return_tensors": "pt"}
        return dict(load_tokenizer(self.checkpoint.folder).apply_chat_template(messages, **options))

    def _from_processor(self, prompt: Prompt) -> Inputs:
        processor = load_processor(self.checkpoint.folder, self.checkpoint.config)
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
        tokenizer = load_tokenizer(folder)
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
        checkpoint, has_tower = self.checkpoint, family_of(self.checkpoint).tower
        auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
        if not checkpoint.mistral_weights:
            options = {"config": checkpoint.config, "dtype": backend.dtype, "trust_remote_code": False}
            return auto.from_pretrained(checkpoint.folder, **options).to(backend.device)
        config = checkpoint.config
        weights = {
            checkpoint.transformers_name(name): mistral_format.transformers_weight(name, weight, config)
            for file in {*checkpoint.weight_files("text"), *checkpoint.weight_files("vision")}
            for name, weight in load_file(file).items()
        }
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        model = model_class.from_pretrained(None, config=config, state_dict=weights, dtype=backend.dtype)
        return model.to(backend.device)
