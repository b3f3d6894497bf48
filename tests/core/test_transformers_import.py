import subprocess
import sys

PROGRAM = """
import sys
from chiasm_core.transformers_import import import_config_validators

import_config_validators()
from chiasm_core.settings import DecoderSettings, EncoderSettings
from chiasm_decoder.startup.loading import load_engine
from chiasm_encoder.loading import load_towers

given = {"model": sys.argv[1], "device": "cpu", "threads": 1}
load_engine(load_towers(EncoderSettings(**given)).checkpoint, DecoderSettings(**given))
print(sorted({"transformers.activations", "transformers.modeling_utils", "sympy"} & sys.modules.keys()))
"""


def test_the_services_load_a_model_without_transformers_modelling_code(tiny_model):
    assert subprocess.check_output([sys.executable, "-c", PROGRAM, tiny_model], text=True) == "[]\n"
