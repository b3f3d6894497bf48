"""Imports transformers' config and image processor code without its modelling code, which takes seconds.

Wherever torch is installed, two of its modules import the modelling code, and with it sympy, accelerate and
torch._dynamo, for one name each. A service uses neither name, so it gives them placeholders.
"""

import sys
from importlib import import_module
from types import ModuleType

IMPORTERS = ("transformers.utils.type_validators", "transformers.processing_utils")
PLACEHOLDERS: dict[str, dict[str, object]] = {
    # With no activations listed, configs skip that check, as they do without torch. `Linear` has its own.
    "transformers.activations": {"ACT2FN": {}},
    "transformers.modeling_utils": {"PreTrainedAudioTokenizerBase": type("NoAudioTokenizer", (), {})},
}


def import_config_validators() -> None:
    """Call it before anything reads a config. A later import of the modelling code gets the real modules."""
    replaced = PLACEHOLDERS.keys() - sys.modules.keys()
    for name in replaced:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(PLACEHOLDERS[name])
    try:
        for name in IMPORTERS:
            import_module(name)
    finally:
        for name in replaced:
            del sys.modules[name]
