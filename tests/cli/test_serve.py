import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from chiasm.flags import as_environment
from chiasm.launcher import free_ports
from chiasm_core.settings import GatewaySettings, ServeSettings
from tests.support.processes import CHIASM, Server
from tests.support.requests import Client, eventually, user


def refusal(*arguments):
    """Run `chiasm serve`, check that it fails and prints only progress before its error, and return that."""
    command = [*CHIASM, "serve", "--port", str(free_ports(1)[0]), *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=180)
    *progress, last = run.stderr.splitlines()
    assert run.returncode == 2 and all(re.search("oad| INFO ", line) for line in progress), run.stderr
    return last


def test_a_busy_port_is_reported_in_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} of 127.0.0.1: Address already in use" in refusal("--port", port)


def test_an_unknown_model_is_reported_in_one_line(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "nobody/nothing" in refusal("nobody/nothing")
    assert "neither a folder" in refusal("/no/such/folder")


def test_an_unsupported_architecture_is_reported_in_one_line(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert "'bert', which is not supported" in refusal(tmp_path)


def test_an_unsupported_text_config_is_refused_before_weights_are_needed(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["rope_parameters"] |= {"partial_rotary_factor": 0.5}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "partial_rotary_factor" in refusal(tmp_path)


def test_a_bad_flag_or_variable_is_named(monkeypatch):
    assert "--dtype" in refusal("--dtype", "int3")
    monkeypatch.setenv("CHIASM_ENCODERS", "none")
    assert "CHIASM_ENCODERS" in refusal()


def test_a_decoders_startup_error_inside_ray_is_reported_in_one_line(tiny_model):
    assert "--kv-cache-tokens 100 cannot hold" in refusal(
        tiny_model, "--kv-cache-tokens", 100, "--max-model-len", 200
    )


def test_settings_reach_a_child_unchanged(monkeypatch):
    given = {"api_key": "a:1,b:2", "mm_processor_kwargs": '{"size": {"x": 1}}', "max_body_bytes": "3MiB"}
    settings = ServeSettings(**given, chat_template="{{ a }}\n b", share_caches=True)
    for name, value in as_environment(settings, GatewaySettings).items():
        monkeypatch.setenv(name, value)
    assert (
        GatewaySettings().model_dump(include=set(ServeSettings.model_fields)).items()
        <= settings.model_dump().items()
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "launcher killed"])
def test_stopping_serve_during_startup_leaves_no_process_not_even_a_frozen_one(tiny_model, number):
    server = Server(tiny_model, "--drain-seconds", 1)
    try:
        eventually(lambda: server.named("raylet/raylet --") and server.named("chiasm encoder"), 120)
        server.named("chiasm encoder")[0].suspend()
        server.process.send_signal(number)
        assert eventually(lambda: not server.processes(), 90)
    finally:
        server.__exit__()


def test_a_base_install_is_told_to_add_the_extra_all(tiny_model):
    script = "import sys; sys.modules['ray'] = None; from chiasm.main import main; main()"
    run = subprocess.run([sys.executable, "-c", script, "serve", tiny_model], capture_output=True, text=True)
    assert run.stderr == "chiasm: `chiasm serve` needs ray. Install Chiasm with its `all` extra.\n"


def test_gateways_share_a_port_their_files_and_their_metrics_and_outlive_each_other(tiny_model, tmp_path):
    with Server(tiny_model, "--gateways", 2, "--files-url", tmp_path, "--threads", 1) as server:
        first, second = server.named("chiasm gateway")
        alone = [Client(f"http://127.0.0.1:{p.environ()['CHIASM_OWN_PORT']}") for p in (first, second)]
        form = {"data": {"purpose": "vision"}, "files": {"file": ("a.txt", b"words")}}
        uploaded = alone[0].http.post("/v1/files", **form).json()["id"]
        assert alone[1].http.get(f"/v1/files/{uploaded}/content").content == b"words"

        def tokens(client, **labels):
            return client.metric("chiasm_tokens_total", kind="prompt", **labels)

        sent = 0
        while not all(map(tokens, alone)):  # each on a new connection
            sent += Client(server.url).chat(user("Hello"), max_tokens=1)["usage"]["prompt_tokens"]
        eventually(lambda: tokens(server) == sent)
        assert [tokens(server, gateway=name) for name in "01"] == [tokens(client) for client in alone]

        first.kill()
        first.wait()
        assert Client(server.url).chat(user("Hello"), max_tokens=1)["choices"]
        assert tokens(Client(server.url), gateway="1") > 0
        eventually(lambda: alone[0].ready() == server.everyone, 120)
    assert server.process.returncode == 0


def can_isolate():
    tools = all(map(shutil.which, ("unshare", "strace", "ip")))
    return tools and subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode == 0


@pytest.mark.skipif(not can_isolate(), reason="needs strace, ip and network namespaces")
def test_serve_contacts_only_loopback_when_the_weights_are_on_disk(tmp_path, smolvlm_on_disk):
    script = f"""
        import signal
        from tests.support.processes import Server
        from tests.support.requests import noise, picture, user
        calls = "trace=connect,sendto,sendmsg,sendmmsg"
        tracer = ["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", "{tmp_path}/calls"]
        with Server(wrapper=tracer) as server:
            server.chat(user(picture(noise(9, 9), "low"), "What is it?"))
            server.named("chiasm serve")[-1].send_signal(signal.SIGINT)
            assert (server.process.wait(60), server.survivors()) == (0, [])
    """
    inside = [
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
        sys.executable,
        "-c",
        textwrap.dedent(script),
    ]
    subprocess.run(["unshare", "-rn", *inside], check=True, timeout=400)
    calls = (tmp_path / "calls").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls
