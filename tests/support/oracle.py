"""transformers' inputs and log-probabilities for a conversation, and the check that a server matches them."""

import pytest
import torch
import transformers

from chiasm.verify.forward import logprobs_of
from chiasm.verify.processors import load_processor
from tests.support.requests import noise, turn


def conversation(sizes=((70, 40), (31, 90), (12, 12)), seed=0):
    """Several images of mixed sizes over several turns, as (role, parts)."""
    first, second, third = (noise(*size, seed=seed + n) for n, size in enumerate(sizes))
    return [
        ("user", [first, "Compare this\n", second, "\nwith that."]),
        ("assistant", ["They differ in colour, and one of them is a good deal taller."]),
        ("user", [third, "And this one?"]),
    ]


class Oracle:
    def __init__(self, folder, model=None):
        self.folder = folder
        self.model = model or transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32
        )

    def inputs(self, turns, **options):
        """The processor's tensors. `options` are its image settings."""
        processor = load_processor(self.folder, self.model.config)
        messages = [
            {
                "role": role,
                "content": [
                    {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
                ],
            }
            for role, parts in turns
        ]
        images = [part for _, parts in turns for part in parts if not isinstance(part, str)]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
        add_bos = not prompt.startswith(processor.tokenizer.bos_token or "")
        return processor(
            text=prompt,
            images=[images] if images else None,
            add_special_tokens=add_bos,
            return_tensors="pt",
            **options,
        )

    def logprobs(self, inputs, answer):
        """[len(answer), vocabulary]: the distribution that each token of `answer` was sampled from."""
        return logprobs_of(self.model, inputs, answer)

    def check(self, client, turns, fields=None, tolerance=1e-3, **options):
        """A `served` client's reply, whose ids and log-probabilities must be transformers'."""
        inputs = self.inputs(turns, **options)
        # A random model is apt to say the placeholder, which transformers would take for an image.
        fields = {
            "logprobs": True,
            "top_logprobs": 20,
            "logit_bias": {self.model.config.image_token_id: -100},
        } | (fields or {})
        reply = client.chat(*(turn(role, *parts) for role, parts in turns), **fields)
        sequence = client.stack.sequences[-1]
        assert sequence.tokens[: sequence.prompt_length] == inputs["input_ids"][0].tolist()
        answer = sequence.tokens[sequence.prompt_length :]
        entries = reply["choices"][0]["logprobs"]["content"]
        for token, entry, expected in zip(answer, entries, self.logprobs(inputs, answer), strict=True):
            assert entry["logprob"] == pytest.approx(expected[token].item(), abs=tolerance)
            ranked = [top["logprob"] for top in entry["top_logprobs"]]
            assert ranked == pytest.approx(expected.topk(20).values.tolist(), abs=tolerance)
        return reply

    def check_all_paths(self, client, sizes=((70, 40), (31, 90), (12, 12)), **options):
        """Checks a cold request, a cached one, and one with other images, which must change the answer."""
        cold = self.check(client, conversation(sizes), **options)
        warm = self.check(client, conversation(sizes), **options)
        other = self.check(client, conversation(sizes, seed=10), **options)
        assert warm["usage"]["image_tiles"]["encoded"] == 0
        assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] >= warm["usage"]["prompt_tokens"] - 16
        before, after = (
            reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"] for reply in (cold, other)
        )
        assert max(abs(a["logprob"] - b["logprob"]) for a, b in zip(before, after, strict=True)) > 0.01
