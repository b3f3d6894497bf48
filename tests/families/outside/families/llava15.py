"""A description that stands for one that a user has added: LLaVA 1.5, with a tower of the user's own."""

from chiasm_core.families import Family
from chiasm_core.families.llava import LlavaGeometry

FAMILY = Family(LlavaGeometry, tower="llava15")
