"""Each family's video form: which frames it takes, at what size, and how the prompt holds them.

transformers' video processors need torchvision, so their rules are written out here.
"""

from collections.abc import Callable

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families import family_of
from chiasm_core.families.video.form import MOST_FRAMES, Clip, VideoForm, VideoLayout, VideoMarks
from chiasm_core.families.video.gemma4 import Gemma4
from chiasm_core.families.video.internvl import InternVl
from chiasm_core.families.video.qwen import Qwen2_5, Qwen3
from chiasm_core.families.video.smolvlm import SmolVlm
from chiasm_core.families.video.stills import Stills

__all__ = ["MOST_FRAMES", "Clip", "Stills", "VideoForm", "VideoLayout", "VideoMarks"]

# By config.json's model_type, or else by the family's module. Any other takes frames as images.
FORMS: dict[str, Callable[[Checkpoint], VideoForm]] = {
    "smolvlm": SmolVlm,
    "qwen2_5_vl": Qwen2_5,
    "qwen3_vl": Qwen3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4,
    "internvl": InternVl,
}


def load_video_form(checkpoint: Checkpoint) -> VideoForm:
    form = FORMS.get(checkpoint.model_type) or FORMS.get(family_of(checkpoint))
    return form(checkpoint) if form else Stills()
