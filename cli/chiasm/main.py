"""Chiasm serves vision-language models through OpenAI's API."""

import argparse
import os
import pkgutil
import sys
from importlib.metadata import version

from pydantic_settings import BaseSettings

from chiasm import lifeline
from chiasm.bench.settings import BenchSettings
from chiasm.client_settings import AskSettings, BatchSettings
from chiasm.flags import add_flags, parse, read_settings, respelled
from chiasm.inspection.options import InspectSettings
from chiasm_core.errors import SetupError
from chiasm_core.settings import DecoderSettings, EncoderSettings, GatewaySettings, ServeSettings
from chiasm_core.telemetry import start_logging

# name: (settings, function, the extra that it needs, summary). A function is imported only to be run.
COMMANDS: dict[str, tuple[type[BaseSettings], str, str, str]] = {
    "serve": (ServeSettings, "chiasm.launcher:serve", "all", "run every service on this machine"),
    "inspect": (
        InspectSettings,
        "chiasm.inspection.command:inspect",
        "all",
        "say what a model needs and costs",
    ),
    "ask": (AskSettings, "chiasm.ask:ask", "all", "ask a server about pictures, and stream its answer"),
    "batch": (BatchSettings, "chiasm.batch.command:batch", "all", "run a file of requests or a folder"),
    "verify": (
        ServeSettings,
        "chiasm.verify.command:verify",
        "all",
        "compare a model's answers with transformers'",
    ),
    "bench": (BenchSettings, "chiasm.bench.command:bench", "bench", "measure servers side by side"),
    "gateway": (GatewaySettings, "chiasm.services:gateway", "gateway", "run a gateway alone"),
    "encoder": (EncoderSettings, "chiasm.services:encoder", "encoder", "run a vision encoder alone"),
    "decoder": (DecoderSettings, "chiasm.services:decoder", "decoder", "run decoders alone, on a local Ray"),
}

# Read by libraries as they are imported. Idle threads must not spin on cores that the services share.
ENVIRONMENT = {
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="chiasm", description=__doc__)
    parser.add_argument("--version", action="version", version=version("chiasm"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (*_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    name, *words = sys.argv[1:] or [""]
    if name not in COMMANDS:
        name = parser.parse_args(sys.argv[1:2]).command  # prints the help, the version or an error, and exits
    kind, function, extra, _ = COMMANDS[name]
    add_flags(commands.choices[name], kind)
    for variable, value in ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    try:
        arguments = parse(commands.choices[name], respelled(words, name, kind), kind)
        settings = read_settings(kind, arguments, lambda note: print(f"chiasm: {note}", file=sys.stderr))
        start_logging(name, getattr(settings, "log_level", "info"))
        lifeline.hold()
        pkgutil.resolve_name(function)(settings)
    except ModuleNotFoundError as error:
        if lifeline.is_held():  # the user typed `chiasm serve`, which needs more than this service does
            name, extra = "serve", "all"
        lifeline.fail(f"`chiasm {name}` needs {error.name}. Install Chiasm with its `{extra}` extra.")
    except SetupError as error:
        lifeline.fail(" ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)
