"""What transformers makes of a conversation with videos.

Its video processors run as they are, with Pillow and torch standing in for torchvision's two functions.
"""

import importlib.util
import io
import sys
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from transformers import image_processing_backends, video_processing_utils
from transformers.video_utils import read_video_pyav

from chiasm.verify.processors import load_processor
from tests.support.oracle import Oracle
from tests.support.videos import video

PROCESSORS = {
    "qwen4_exp": ("qwen3_vl", "Qwen3VL"),
    "smolvlm": ("smolvlm", "SmolVLM"),
    "qwen2_vl": ("qwen2_vl", "Qwen2VL"),
    "qwen2_5_vl": ("qwen2_vl", "Qwen2VL"),
    "qwen3_vl": ("qwen3_vl", "Qwen3VL"),
    "qwen3_5": ("qwen3_vl", "Qwen3VL"),
    "gemma4": ("gemma4", "Gemma4"),
    "gemma4_unified": ("gemma4_unified", "Gemma4Unified"),
    "internvl": ("internvl", "InternVL"),
}


def resize(frames, size, interpolation, antialias):
    images = (Image.fromarray(frame.permute(1, 2, 0).numpy()) for frame in frames.flatten(0, -4))
    resized = np.stack([image.resize(tuple(size)[::-1], int(interpolation)) for image in images])
    return torch.from_numpy(resized).permute(0, 3, 1, 2).unflatten(0, frames.shape[:-3]).contiguous()


def normalize(frames, mean, std, inplace=False):
    return (frames - torch.as_tensor(mean).view(-1, 1, 1)) / torch.as_tensor(std).view(-1, 1, 1)


FUNCTIONS = SimpleNamespace(
    resize=resize,
    normalize=normalize,
    grayscale_to_rgb=lambda frames: frames,
    InterpolationMode=SimpleNamespace(LANCZOS=None),
)


@cache
def video_processor_class(model_type):
    folder, name = PROCESSORS[model_type]
    spec = importlib.util.find_spec(f"transformers.models.{folder}.video_processing_{folder}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    module.tvF = image_processing_backends.tvF = video_processing_utils.tvF = FUNCTIONS
    image_processing_backends.pil_torch_interpolation_mapping = list(range(6))
    package = SimpleNamespace(functional=FUNCTIONS)
    package.transforms = package.v2 = package
    names = ["torchvision", "torchvision.transforms", "torchvision.transforms.v2"]
    stand_ins = dict.fromkeys(names, package) | {"torchvision.transforms.v2.functional": FUNCTIONS}
    sys.modules.update(stand_ins)
    try:
        spec.loader.exec_module(module)
    finally:
        for stand_in in stand_ins:
            del sys.modules[stand_in]
    kind = getattr(module, f"{name}VideoProcessor")
    if model_type == "smolvlm":  # a frame is resized once, and not by way of a larger size
        kind.resize = lambda self, frames, size, resample: resize(
            frames, [self.max_image_size["longest_edge"]] * 2, resample, True
        )
    return kind


class VideoOracle(Oracle):
    """A video is its file's bytes. `template` is the checkpoint's with a branch for videos."""

    def __init__(self, folder, template):
        super().__init__(folder)
        self.template = template
        self.processor = load_processor(folder, self.model.config)
        self.processor.video_processor = video_processor_class(self.model.config.model_type).from_pretrained(
            folder
        )

    def check(self, client, turns, fields=None, **sampling):
        sent = [(role, [video(p) if isinstance(p, bytes) else p for p in parts]) for role, parts in turns]
        return super().check(client, sent, fields, files=turns, **sampling)

    def inputs(self, _, files, **sampling):
        """`files` are the turns with each video as its bytes."""

        def content(part):
            if isinstance(part, str):
                return {"type": "text", "text": part}
            return {"type": "video" if isinstance(part, bytes) else "image"}

        def sample(metadata):
            return np.asarray(processor.video_processor.sample_frames(metadata, **sampling))

        processor, parts = self.processor, [part for _, own in files for part in own]
        messages = [{"role": role, "content": list(map(content, own))} for role, own in files]
        prompt = processor.apply_chat_template(messages, self.template, add_generation_prompt=True)
        images = [part for part in parts if isinstance(part, Image.Image)]
        videos = [read_video_pyav(io.BytesIO(part), sample) for part in parts if isinstance(part, bytes)]
        inputs = processor(
            text=prompt,
            images=[images] if images else None,
            videos=[frames for frames, _ in videos],
            video_metadata=[facts for _, facts in videos],
            do_sample_frames=False,
            add_special_tokens=False,
            return_tensors="pt",
        )
        inputs.pop("video_metadata", None)
        return inputs
