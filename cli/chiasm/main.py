"""Chiasm serves vision-language models through OpenAI's API."""

import argparse
import os
import pkgutil
import sys
from importlib.metadata import version

from pydantic_settings import BaseSettings

from chiasm import lifeline
from chiasm.client_settings import AskSettings, BatchSettings, BenchSettings, ChatSettings, ConvertSettings
from chiasm.flags import add_flags, parse, read_settings
from chiasm.inspection.options import InspectSettings
from chiasm_core.errors import SetupError
from chiasm_core.served_models import only_model
from chiasm_core.settings import Common, DecoderSettings, EncoderSettings, GatewaySettings, ServeSettings
from chiasm_core.telemetry import start_logging

# name: (settings, function in this package, the extra that it needs, summary). Only the function that runs is
# imported, which keeps start-up fast.
COMMANDS: dict[str, tuple[type[BaseSettings], str, str, str]] = {
    "serve": (ServeSettings, "launcher:serve", "all", "serve models, with every service on this machine"),
    "inspect": (InspectSettings, "inspection.command:inspect", "all", "estimate a model's memory and tokens"),
    "ask": (AskSettings, "ask:ask", "all", "ask a server about images, PDFs or videos"),
    "chat": (ChatSettings, "chat:chat", "all", "hold a conversation with a server, adding files"),
    "convert": (ConvertSettings, "convert.command:convert", "convert", "convert documents to Markdown"),
    "batch": (BatchSettings, "batch.command:batch", "all", "run a JSONL file of requests, or a folder"),
    "verify": (ServeSettings, "verify.command:verify", "all", "compare a model's output with transformers'"),
    "bench": (BenchSettings, "bench.command:bench", "bench", "benchmark servers side by side"),
    "gateway": (GatewaySettings, "services:gateway", "gateway", "run only a gateway"),
    "encoder": (EncoderSettings, "services:encoder", "encoder", "run only a vision encoder"),
    "decoder": (DecoderSettings, "services:decoder", "decoder", "run only decoders, on a local Ray"),
}
SEVERAL_MODELS = ("serve", "gateway", "decoder")  # the commands that can run more than one

# Libraries read these when they are imported. Idle threads must not spin on cores that the services share.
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
    settings_type, function, extra, _ = COMMANDS[name]
    add_flags(commands.choices[name], settings_type)
    for variable, value in ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    try:
        arguments = parse(commands.choices[name], words, settings_type)
        settings = read_settings(
            settings_type, arguments, lambda note: print(f"chiasm: {note}", file=sys.stderr)
        )
        if isinstance(settings, Common) and name not in SEVERAL_MODELS:
            settings = only_model(settings, f"`chiasm {name}`")
        start_logging(name, getattr(settings, "log_level", "info"))
        lifeline.watch_launcher()
        pkgutil.resolve_name(f"chiasm.{function}")(settings)
    except ModuleNotFoundError as error:
        if lifeline.has_launcher():  # the user typed `chiasm serve`, which needs more than this service does
            name, extra = "serve", "all"
        lifeline.fail(f"`chiasm {name}` needs {error.name}. Install Chiasm with its `{extra}` extra.")
    except SetupError as error:
        lifeline.fail(" ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(130)
