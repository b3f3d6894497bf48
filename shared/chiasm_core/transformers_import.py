"""Imports transformers' config classes without its modelling code, in a service that has torch.

Wherever torch is installed, the validators of those classes import `transformers.activations`, and through
it sympy, accelerate and torch.distributed.tensor, only to list the names of the activations. With an empty
list they skip that check, as they do without torch. Chiasm checks those names itself.
"""

import sys
from importlib import import_module
from types import ModuleType

ACTIVATIONS = "transformers.activations"


def import_config_validators() -> None:
    """Call it before anything reads a config. A later import of the activations gets the real module."""
    if ACTIVATIONS in sys.modules:
        return
    sys.modules[ACTIVATIONS] = ModuleType(ACTIVATIONS)
    vars(sys.modules[ACTIVATIONS])["ACT2FN"] = {}
    try:
        import_module("transformers.utils.type_validators")
    finally:
        del sys.modules[ACTIVATIONS]
