"""How memory is divided, at the sizes of real models."""

from dataclasses import replace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from chiasm.flags import as_environment
from chiasm_core.budget import with_queues_for
from chiasm_core.errors import SetupError
from chiasm_core.settings import GatewaySettings, ServeSettings
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.startup.loading import load_engine
from chiasm_decoder.startup.pools import Limits, Pools
from chiasm_gateway.admission import AdmissionControl
from tests.support.requests import eventually, user
from tests.support.stack import Stack

GIB = 2**30
PIXTRAL = {"model_type": "mistral", "num_hidden_layers": 40, "sliding_window": None}  # 160 KiB a token
SHAPES = {
    "dense": read_architecture(transformers.LlavaNextConfig(text_config=PIXTRAL)),
    "sliding": read_architecture(transformers.Gemma3Config()),
    "recurrent": read_architecture(transformers.Qwen3_5Config()),
}


def divide(name, room, on_gpu=True, context=1_024_000, given=False, **more):
    return Pools(SHAPES[name], 2, on_gpu, Limits(context, given, 64, **more)).divide(room, GIB)


@pytest.mark.parametrize(("on_gpu", "context"), [(True, 262_144), (False, 65_536)])
def test_the_default_context_fills_a_gpu_or_a_quarter_of_a_cpus_memory(on_gpu, context):
    capacity = divide("dense", 41 * GIB, on_gpu)
    assert (capacity.context, capacity.pool_sizes) == (context, [context // 16])


def test_the_default_context_is_the_models_maximum_if_that_fits():
    assert divide("dense", 41 * GIB, context=8192).context == 8192


def test_max_model_len_may_take_all_of_a_cpus_memory_but_no_more():
    assert divide("dense", 41 * GIB, False, 200_000, given=True).context == 200_000
    with pytest.raises(
        SetupError, match=r"300000 tokens .* enough for 262144 tokens. Lower .* --max-model-len"
    ):
        divide("dense", 41 * GIB, False, 300_000, given=True)


def test_kv_cache_tokens_limits_the_default_context():
    assert divide("dense", 41 * GIB, kv_cache_tokens=5000).context == 5000


def test_a_long_context_leaves_memory_for_the_recurrent_states():
    assert divide("recurrent", 41 * GIB, context=10**7).max_sequences == 64


@pytest.mark.parametrize(
    ("name", "room", "on_gpu", "given", "sequences", "step_tokens", "queue"),
    [
        ("dense", 105, True, {}, 512, 4096, 2048),
        ("dense", 21, True, {}, 256, 2048, 1024),
        ("dense", 4, True, {}, 64, 2048, 256),
        ("recurrent", 55, True, {}, 480, 4096, 1920),
        ("dense", 105, True, {"kv_cache_tokens": 100_000}, 192, 4096, 768),
        ("dense", 105, True, {"max_sequences": 64, "step_tokens": 512}, 64, 512, 256),
        ("dense", 105, False, {}, 64, 256, 0),
    ],
)
def test_default_batch_limits_grow_with_a_gpus_memory(
    name, room, on_gpu, given, sequences, step_tokens, queue
):
    limits = replace(Limits(32768, False, None), **given)
    capacity = Pools(SHAPES[name], 2, on_gpu, limits, room * GIB).divide(room * GIB, GIB)
    assert (capacity.max_sequences, capacity.step_tokens, capacity.queue) == (sequences, step_tokens, queue)


def test_queues_grow_as_far_as_the_hosts_memory_allows_and_never_shrink():
    def bounds(places, memory):
        sized = with_queues_for(ServeSettings(), places, memory * GIB)
        return sized.max_requests, sized.max_queued_sequences, sized.max_queued_tiles, sized.max_queued_bytes

    assert bounds(2048, 128) == (2048, 2048, 4096, 8 * GIB)
    assert bounds(2048, 16) == (2048, 2048, 4096, 2 * GIB)
    assert bounds(0, 128) == bounds(256, 4) == (256, 256, 512, GIB)


def test_a_child_process_keeps_explicit_queue_limits_and_scales_the_default_ones(monkeypatch):
    for name, value in as_environment(ServeSettings(max_requests=256), GatewaySettings).items():
        monkeypatch.setenv(name, value)
    sized = with_queues_for(GatewaySettings(), 2048, 128 * GIB)
    assert (sized.max_requests, sized.max_queued_bytes) == (256, 8 * GIB)


def test_a_gateways_request_limit_grows_with_its_gpu_decoders(tiny_model, monkeypatch):
    def as_on_a_gpu(checkpoint, settings):
        engine = load_engine(checkpoint, settings)
        engine.capacity = replace(engine.capacity, max_sequences=256, queue=1024)
        return engine

    gates, gate = [], AdmissionControl.__init__
    monkeypatch.setattr(
        AdmissionControl, "__init__", lambda self, *given: gates.append(self) or gate(self, *given)
    )
    with Stack(tiny_model) as stack:
        stack.encoder(), stack.decoder()
        decoders = stack.decoder(as_on_a_gpu), stack.decoder(as_on_a_gpu, max_queued_sequences=300)
        stack.gateway()
        assert [each.decoder.slots.limit for each in stack.decoders] == [256, 1024, 300]
        assert eventually(lambda: gates[0].requests.limit == 1324)
        decoders[0].stop()
        assert eventually(lambda: gates[0].requests.limit == 300)


@given(
    st.sampled_from(list(SHAPES)),
    st.integers(0, 80 * GIB),
    st.booleans(),
    st.booleans(),
    st.integers(1, 10**6),
)
def test_the_pools_fit_the_free_memory_and_hold_one_full_context(name, room, on_gpu, is_given, context):
    pools = Pools(SHAPES[name], 2, on_gpu, Limits(context, is_given, None), room)
    try:
        capacity = pools.divide(room, GIB)
    except SetupError:
        assert is_given or room < 1.3 * GIB
        return
    assert pools.kv_bytes(capacity.pool_sizes) + capacity.state_slots * pools.slot_bytes <= room - GIB
    assert capacity.context <= 16 * max(capacity.pool_sizes)
    assert capacity.context == context or not is_given
    assert capacity.max_sequences >= 1 and capacity.state_slots >= 2 * capacity.max_sequences * (
        name == "recurrent"
    )


def test_the_gateway_takes_the_least_context_that_its_decoders_report(tiny_model, caplog):
    with Stack(tiny_model) as stack:
        stack.encoder(), stack.decoder(), stack.decoder(kv_cache_tokens=300)
        client = stack.gateway()
        assert "The context is 300 tokens and not the model's 2048" in caplog.text
        assert client.http.get("/v1/models").json()["data"][0]["max_model_len"] == 300
        assert "is 300 tokens" in client.post(user("x" * 400)).json()["error"]["message"]
        assert client.chat(user("x" * 200), max_tokens=1000)["usage"]["total_tokens"] == 300
