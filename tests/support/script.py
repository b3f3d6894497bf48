"""Makes a tiny model generate a given text, by biasing its logits."""

import re
from contextlib import contextmanager
from functools import cache
from unittest import mock

from chiasm_core.settings import Api
from chiasm_decoder.runner.sampling import host as sampler
from chiasm_gateway.serving.model import load_model

APART = "\ue000"  # in a script, keeps the characters on its two sides from being one token


@cache
def prompter_of(folder):
    return load_model(Api(model=folder)).prompter


def tokens_of(prompter, text):
    spellings = {prompter.bytes_of(token): token for token in range(320) if prompter.bytes_of(token)}
    words = b"|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return [spellings[word] for part in text.split(APART) for word in re.findall(words, part.encode())]


@contextmanager
def scripted(client, text):
    """Biases the model to generate `text` and then stop. A grammar may overrule it."""
    prompter = prompter_of(client.stack.settings["model"])
    script, adjust = tokens_of(prompter, text), sampler.adjust

    def biased(logits, sampling, tokens, prompt_length):
        scores, said = adjust(logits, sampling, tokens, prompt_length).copy(), len(tokens) - prompt_length
        scores[script[said] if said < len(script) else prompter.stop_tokens[0]] += 1000
        return scores

    with mock.patch.object(sampler, "adjust", biased):
        yield script
