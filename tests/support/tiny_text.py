"""Tiny text-only checkpoints, as transformers saves them."""

import torch
import transformers

from tests.support.tiny import TEXT, byte_tokenizer

# Like most text models' templates, this takes a message's content only as a string.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ greeting | default('') }}{% endif %}"
)


@torch.no_grad()
def text_model(folder, model_type="llama", seed=0, **config):
    tokenizer = byte_tokenizer(
        ["<s>", "<|im_start|>", "<|im_end|>"],
        bos_token="<s>",
        eos_token="<|im_end|>",
        add_bos_token=True,  # which a chat's prompt must not get, since the template writes none
        chat_template=TEMPLATE,
    )
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    torch.manual_seed(seed)
    described = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), **TEXT | ids | config
    )
    model = transformers.AutoModelForCausalLM.from_config(described)
    for parameter in model.parameters():
        if parameter.std() == 0:  # norms and biases start constant, which would hide a mix-up
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
