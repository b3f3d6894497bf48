"""The three kinds of vLLM or llama.cpp flag: an alias of a setting, accepted with a note, or refused."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from chiasm_core.errors import SetupError


@dataclass(frozen=True)
class PeerFlag:
    names: str  # every spelling, separated by spaces, with the canonical one first

    @property
    def spellings(self) -> list[str]:
        return self.names.split()

    @property
    def flag(self) -> str:
        return self.spellings[0]

    @property
    def name(self) -> str:
        """The flag as a Python keyword, such as max_num_seqs."""
        return self.flag.removeprefix("--").replace("-", "_")


@dataclass(frozen=True)
class Alias(PeerFlag):
    setting: str
    convert: Callable[[Any], Any] = lambda value: value  # gives None to leave the setting at its default
    caveat: Callable[[Any], str] = lambda _: ""  # a note on any part of the value that has no effect
    nargs: str | None = None
    others: Callable[[Any], Mapping[str, Any]] = lambda _: {}  # further settings that the value implies

    def apply(self, value: Any) -> tuple[dict[str, Any], str]:
        """The settings that the value stands for, and a note."""
        try:
            caveat = self.caveat(value)
            return {
                self.setting: self.convert(value),
                **self.others(value),
            }, caveat and f"{self.flag}: {caveat}."
        except (ValueError, TypeError, KeyError) as error:
            reason = f"it needs the key {error}" if isinstance(error, KeyError) else error
            raise SetupError(f"{self.flag}: {reason}.") from None


@dataclass(frozen=True)
class Noted(PeerFlag):
    """A flag that is accepted and ignored: it asks for what Chiasm always does, or changes no answer."""

    reason: str
    nargs: int | str | None = 0
    only: tuple[str, ...] = ()  # if set, the only values that are safe to ignore

    def note(self, value: Any) -> str:
        if self.only and str(value) not in self.only:
            raise SetupError(f"{self.flag} {value} is not supported: {self.reason}.")
        return f"{self.flag} is not needed: {self.reason}."


@dataclass(frozen=True)
class Refused(PeerFlag):
    """A flag that cannot be ignored, because that would change answers or weaken security."""

    advice: str

    def refusal(self, typed: str = "") -> SetupError:
        return SetupError(f"{typed or self.flag} is not supported. {self.advice}.")
