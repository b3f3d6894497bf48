import os
import re
import shlex
import sys
from pathlib import Path

import pytest

import chiasm.main
from chiasm.flags import POSITIONAL, flag
from chiasm.peer_flags.kinds import Alias, Noted, Refused
from chiasm.peer_flags.table import PEER_FLAGS
from chiasm_core.settings import ServeSettings


@pytest.fixture
def typed(monkeypatch, capsys):
    """Parse a `chiasm` command line. Return its settings or its exit status, and all that it printed."""

    monkeypatch.delenv("CHIASM_DTYPE")

    def typed(line):
        reached = []
        monkeypatch.setattr(os, "environ", dict(os.environ))
        monkeypatch.setattr(sys, "argv", ["chiasm", *shlex.split(line)])
        monkeypatch.setattr(chiasm.main, "start_logging", lambda *_: None)
        monkeypatch.setattr(chiasm.main.pkgutil, "resolve_name", lambda _: reached.append)
        try:
            chiasm.main.main()
        except SystemExit as stop:
            reached.append(stop.code)
        return reached[0], "".join(capsys.readouterr())

    return typed


def given(settings):
    return settings.model_dump(include=settings.model_fields_set)


def test_a_command_line_of_vllm_runs_with_a_note_for_each_flag_that_is_not_needed(typed):
    settings, said = typed(
        """serve Qwen/Qwen3-VL-8B-Instruct -tp 2 --gpu-memory-utilization=0.8 --max_num_seqs 16 -O3
        --max-model-len 32K --limit-mm-per-prompt '{"image": 4}' --trust-remote-code --dtype half
        --enable-auto-tool-choice --tool-call-parser hermes --max-num-batched-tokens 8k -dp 2"""
    )
    assert given(settings) == {
        "model": "Qwen/Qwen3-VL-8B-Instruct",
        "tensor_parallel_size": 2,
        "memory_fraction": 0.8,
        "max_sequences": 16,
        "max_model_len": 32768,
        "max_images": 4,
        "dtype": "float16",
        "step_tokens": 8000,
        "decoders": 2,
    }
    noted = ["--optimization-level", "--trust-remote-code", "--enable-auto-tool-choice", "--tool-call-parser"]
    assert re.findall(r"(?m)^chiasm: (\S+) is not needed: ", said) == noted and said.count("\n") == 4


def test_a_command_line_of_llama_cpp_runs(typed):
    settings, _ = typed("serve -hf some/model -c 4096 -np 4 -ngl 0 --jinja -fa on -a short -t -1 --port 8080")
    assert given(settings) == {
        "model": "some/model",
        "max_model_len": 4096,
        "max_sequences": 4,
        "device": "cpu",
        "served_model_name": ["short"],
        "port": 8080,
    }


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--limit-mm-per-prompt image=3,audio=0", {"max_images": 3}),
        ("--limit-mm-per-prompt.image 3", {"max_images": 3}),
        ("""--limit-mm-per-prompt '{"image": {"count": 3, "width": 512}}'""", {"max_images": 3}),
        (
            "--mm-processor-kwargs.size.longest_edge=512",
            {"mm_processor_kwargs": {"size": {"longest_edge": 512}}},
        ),
        ("""--lora-modules a=/x '{"name": "b", "path": "/y"}'""", {"lora": {"a": "/x", "b": "/y"}}),
        ("""-sc '{"method": "ngram", "num_speculative_tokens": 5}'""", {"speculate": 5}),
        ("""-sc '{"method": "mtp", "num_speculative_tokens": 2}'""", {"speculate": 2, "draft_head": "mtp"}),
        ("""-sc '{"model": "gemma-assistant"}'""", {"draft_head": "gemma-assistant"}),
        ("""--allowed-origins '["http://a", "http://b"]'""", {"allowed_origins": ["http://a", "http://b"]}),
        (
            """--mm-processor-kwargs '{"size": {"a": 1}, "b": 1}' --mm-processor-kwargs.size.c 2
            --mm-processor-kwargs '{"b": 3}'""",
            {"mm_processor_kwargs": {"size": {"a": 1, "c": 2}, "b": 3}},
        ),
        ("--lora-modules a=/x --lora-modules b=/y", {"lora": {"a": "/x", "b": "/y"}}),
        ("--port 1 --port 2", {"port": 2}),
        ("a/b --model a/b", {"model": "a/b"}),
        ("--api-key a:ka b:k/b", {"api_key": ["a:ka", "b:k/b"]}),
        (
            "--api-key ka kb --served-model-name a b",
            {"api_key": ["ka", "kb"], "served_model_name": ["a", "b"]},
        ),
        ("a/b --served-model-name c d/e", {"model": "a/b", "served_model_name": ["c", "d/e"]}),
        ("--api-key ka k/b --model a/b", {"api_key": ["ka", "k/b"], "model": "a/b"}),
        ("--api-key ka --api-key k/b", {"api_key": ["ka", "k/b"]}),
        ("--api-key=ka a/b", {"api_key": ["ka"], "model": "a/b"}),
        ("--allowed-media-hosts a 10.0.0.0/8", {"allowed_media_hosts": ["a", "10.0.0.0/8"]}),
        ("--max-model-len -1 --quantization awq_marlin", {}),
        ("--generation-config vllm --log-level DEBUG", {"generation_config": "none", "log_level": "debug"}),
        ("--num-gpu-blocks-override 100 --no-kernels", {"kv_cache_tokens": 1600, "kernels": False}),
        ("--api-server-count 1 --enforce-eager some/model", {"gateways": 1, "model": "some/model"}),
    ],
)
def test_flag_values_are_parsed_as_vllm_and_llama_cpp_spell_them(typed, words, expected):
    assert given(typed(f"serve {words}")[0]) == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serve --max-modle-len 9", "no flag --max-modle-len. Did you mean --max-model-len?"),
        ("serve --gpu-memory-utilisation=0.5", "Did you mean --gpu-memory-utilization?"),
        ("serve a/b --model c/d", "The model is named twice"),
        ("serve a/b -hf c/d", "The model is named twice"),
        ("serve --served-model-name name a/b", "after --served-model-name could be the model"),
        ("serve --allowed-hosts name a/b --port 1", "after --allowed-hosts could be the model"),
        ("inspect --image 9x9 a/b", "after --image could be the model"),
        ("serve --limit-mm-per-prompt image=1 --limit-mm-per-prompt.video 2", "is given twice"),
        ("serve --zzz", "`chiasm serve --help` lists them all"),
        ("ask --max-token 5 Why?", "Did you mean --max-tokens?"),
        ("serve --max-num-seqs 4 --max-sequences 5", "Give only one of them"),
        ("serve --max-model-len lots", "'lots' is not a count"),
        ("serve --kv-cache-dtype fp8", "--kv-cache-dtype fp8 is not supported"),
        ("serve --limit-mm-per-prompt '{image'", "--limit-mm-per-prompt: "),
        ("serve --limit-mm-per-prompt.image 1 --limit-mm-per-prompt.image.count 2", "is given twice"),
        ("""serve -sc '{"method": "eagle"}'""", 'only the methods "ngram"'),
        ("serve --gateways 2 --files-url memory://files", "only its own uploads"),
        *[(f"serve {peer.flag} x", peer.advice) for peer in PEER_FLAGS if isinstance(peer, Refused)],
    ],
)
def test_an_unusable_command_line_is_refused_in_one_line(typed, line, words):
    status, said = typed(line)
    assert (status, said.count("\n")) == (2, 1) and words in said


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serve --api-key hunter2 org/model", "--api-key"),
        ("serve --api-key hunter2 folder --port 1", "--api-key"),
        ("gateway --api-key hunter1 hunter2 ~/missing", "--api-key"),
        ("serve --api-key=hunter1 hunter2", "--api-key"),
        ("serve --api-key=hunter1 hunter2 --model org/model", "--api-key"),
        ("serve --secret hunter1 hunter2", "--secret"),
        ("serve --api-key -hunter2", "--api-key=KEY"),
        ("serve org/model --api-key=hunter1 hunter2", "--api-key"),
        ("--api-key hunter2 serve", "required: command"),
    ],
)
def test_a_key_is_never_confused_with_the_model_or_printed(typed, tmp_path, monkeypatch, line, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    status, said = typed(line)
    assert status == 2 and words in said and "hunter" not in said


def test_every_ignored_peer_flag_is_accepted_with_a_note_in_each_spelling(typed):
    for peer in PEER_FLAGS:
        if isinstance(peer, Noted):
            value = "" if peer.nargs == 0 else (*peer.only, "1")[0]
            settings, said = typed("serve " + " ".join(f"{name} {value}" for name in peer.spellings))
            assert (given(settings), said) == ({}, f"chiasm: {peer.flag} is not needed: {peer.reason}.\n")


@pytest.mark.parametrize("command", chiasm.main.COMMANDS)
def test_help_lists_every_flag(typed, command):
    fields = chiasm.main.COMMANDS[command][0].model_fields
    status, said = typed(f"{command} --help")
    flags = {flag(name) for name, field in fields.items() if POSITIONAL not in field.metadata}
    assert status == 0 and set(re.findall(r"(?m)^  (--[\w-]+)", said)) == flags


def test_help_has_the_everyday_flags_first(typed):
    said = typed("serve --help")[1]
    assert (
        said.index("everyday:") < said.index("--port") < said.index("replicas:") < said.index("--max-pixels")
    )


def test_the_manual_has_every_flag_of_the_peers_and_each_alias_leads_to_a_setting():
    page = (Path(__file__).parents[2] / "docs/switching.md").read_text()
    assert {name for peer in PEER_FLAGS for name in peer.spellings} <= set(re.findall(r"`(-[\w-]+)", page))
    assert {p.setting for p in PEER_FLAGS if isinstance(p, Alias)} <= set(ServeSettings.model_fields)
