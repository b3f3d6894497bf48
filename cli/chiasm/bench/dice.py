"""Chance: a seed shapes the work, and a salt keeps it new to a server that has seen the seed."""

from dataclasses import dataclass
from random import Random

# Common enough to be one token each in most vocabularies, so that the salt changes no count.
WORDS = """
    time year people way day man thing woman life child world school state family student group country
    problem hand part place case week company system program question work government number night point
    home water room mother area money story fact month book eye job word business issue side kind head
    house service friend father power hour game line end member law car city name team minute idea body
    back parent face level office door health person art war history party result change music reason
    """.split()  # noqa: SIM905
OPENING_WORDS = 6


@dataclass(frozen=True)
class Dice:
    seeded: Random
    salted: Random

    @classmethod
    def of(cls, seed: int, salt: str, label: str) -> "Dice":
        return cls(Random(f"{seed} {label}"), Random(f"{salt} {label}"))

    def words(self, count: int) -> str:
        """The opening is salted, which is enough to miss a prefix cache."""
        opening = self.salted.choices(WORDS, k=min(count, OPENING_WORDS))
        return " ".join(opening + self.seeded.choices(WORDS, k=count - len(opening)))
