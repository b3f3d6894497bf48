"""Wraps a checkpoint's tokenizer so that only the chat template, and no user, can write special tokens."""

import json
import re
from functools import lru_cache
from pathlib import Path

from tokenizers import AddedToken, normalizers

from chiasm_core.checkpoint.tokenizer import UNMARKED_CONTROL, load_tokenizer
from chiasm_core.errors import SetupError

# Unicode reserves these for a program's private use. The tokenizer looks for control tokens first
# and removes this afterwards, so a control token with it inside is tokenized as the text it spells.
BREAK = "\ufdd0\ufdef"
CACHED_TOKENS = 2**15  # size of the cache of tokens' bytes, which every generated token needs


def byte_level_alphabet() -> dict[str, int]:
    """GPT-2's spelling of bytes: printable ones as themselves, and the rest from U+0100 on."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


class Tokenizer:
    """Safe to share between threads, since nothing about it changes after it is made."""

    def __init__(self, folder: Path, controls: list[str]) -> None:
        """`controls` count as control tokens even if the checkpoint does not mark them so."""
        try:
            loaded = load_tokenizer(folder)
            self.backend = backend = loaded.backend_tokenizer
        except Exception as error:
            raise SetupError(f"transformers cannot read the tokenizer in {folder}: {error}") from error
        self.named: dict[str, str] = loaded.special_tokens_map  # bos_token and so on, for templates
        self.template: str | None = loaded.get_chat_template() if loaded.chat_template else None
        self.added = backend.get_added_tokens_decoder()
        self.controls = {
            i: t.content
            for i, t in self.added.items()
            if t.special or t.content in controls or UNMARKED_CONTROL.fullmatch(t.content)
        }
        backend.no_truncation()
        backend.no_padding()
        backend.add_special_tokens(
            [
                AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False, special=True)
                for i, t in self.added.items()
                if i in self.controls and t.normalized
            ]
        )
        steps = [normalizers.Replace(BREAK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

        spellings = {*self.controls.values(), *controls}
        beginnings = {word[:length] for word in spellings for length in range(1, len(word))}
        # A token's prefix at the end of a text is escaped too, since the next part may complete it.
        whole, begun = ("|".join(map(re.escape, words)) for words in (spellings, beginnings))
        firsts = re.escape("".join({word[0] for word in spellings}))
        self.typed_control = re.compile(rf"(?=[{firsts}])(?={whole}|(?:{begun})\s*\Z)(.)", re.DOTALL)
        byte_level = "ByteLevel" in json.dumps(json.loads(backend.decoder.__getstate__()))
        self.alphabet = byte_level_alphabet() if byte_level else None
        self.bytes_of = lru_cache(CACHED_TOKENS)(self._bytes_of)

    def escape(self, text: str) -> str:
        """Escapes a user's text, so that no part of it is tokenized as a control token."""
        return self.typed_control.sub(rf"\1{BREAK}", text)

    def id_of(self, token: str) -> int | None:
        found: int | None = self.backend.token_to_id(token)
        return found

    def encode(self, text: str, add_bos: bool = False) -> list[int]:
        # The batch call releases the GIL.
        return list(self.backend.encode_batch_fast([text], add_special_tokens=add_bos)[0].ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=False))

    def _bytes_of(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Ids beyond the vocabulary have none."""
        piece: str = self.backend.id_to_token(token) or ""
        if token in self.added:
            return piece.replace("▁", " ").encode()
        if self.alphabet:
            return bytes(self.alphabet[character] for character in piece)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()
