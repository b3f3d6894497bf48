"""`chiasm serve` with two models, as real processes."""

from tests.support.processes import Server
from tests.support.requests import eventually, noise, user
from tests.support.tiny_text import text_model


def test_two_models_share_a_gateway_and_a_ray_and_one_outlives_the_others_replicas(tiny_model, tmp_path):
    config = tmp_path / "chiasm.yaml"
    config.write_text(
        f"threads: 1\nmodels:\n- {{model: {tiny_model}, served-model-name: eyes}}\n"
        f"- {{model: {text_model(tmp_path / 'text')}, served-model-name: words}}\n"
    )
    with Server("--config", config) as server:
        assert server.everyone["models"] == {
            "eyes": {"encoders": 1, "decoders": 1},
            "words": {"encoders": 0, "decoders": 1},
        }
        assert [len(server.named(words)) for words in ("raylet/raylet --", "chiasm encoder")] == [1, 1]
        assert server.chat(user(noise(40, 40), "What?"), model="eyes")["choices"]
        assert server.metric("chiasm_encoder_tiles_encoded_total", model="eyes") > 0

        first_port = server.named("chiasm decoder")[0].environ()["CHIASM_PORT"]
        for process in server.named(f"ServeReplica:decoder-{first_port}:") + server.named("chiasm encoder"):
            process.kill()
        eventually(lambda: server.ready()["models"]["eyes"]["decoders"] == 0)
        assert server.chat(user("Hello"), model="words")["choices"]
        assert server.metric("chiasm_decoder_steps_total", model="words") > 0
    assert server.process.returncode == 0
