"""A tiny LLaVA 1.5."""

import transformers
from tokenizers import processors

from tests.support import tiny


def llava(folder):
    """One tile of 16 pixels that gives 16 tokens. As published, the tokenizer adds <s>, not the template."""
    controls = ["<s>", "<end_of_utterance>", "<image>"]
    tokenizer = tiny.byte_tokenizer(controls, bos_token="<s>", eos_token="<end_of_utterance>")
    bos = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    clip = {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 4, "num_hidden_layers": 3}
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer)} | tiny.TEXT | ids,
        vision_config=tiny.VISION | clip,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    template = tiny.IDEFICS3_TEMPLATE.removeprefix("<s>")
    processor = transformers.LlavaProcessor(
        images, tokenizer, 4, "default", template, num_additional_image_tokens=1
    )
    return tiny.save(folder, config, processor)
