import gc
import os
import signal

import pytest
from hypothesis import settings
from transformers.utils import logging

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import Backend, warm_up_vector_math
from chiasm_core.settings import ServeSettings
from tests.support import tiny
from tests.support.redis_server import RedisServer
from tests.support.stack import served

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
logging.disable_progress_bar()
# Answers are compared with transformers' in float32, and `auto` is bfloat16 on some CPUs and has int8
# activations for quantised weights. Every service, LLM and subprocess reads this unless a test gives a dtype.
os.environ["CHIASM_DTYPE"] = "float32"
warm_up_vector_math()  # for transformers, which may run before any Backend exists
# A background job ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """A full collection would stop the services in this process while it went through every import."""
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture
def unrounded_activations(monkeypatch):
    """int8 as on a processor with no integer products, where transformers on the same weights is exact."""
    monkeypatch.setattr(Backend, "for_quantization", lambda backend, *formats: backend)


@pytest.fixture
def redis_server():
    server = RedisServer().start()
    yield server
    server.kill()


@pytest.fixture(scope="module")
def client(tiny_model):
    with served(tiny_model) as client:
        yield client


@pytest.fixture(scope="session")
def smolvlm_on_disk():
    checkpoint = Checkpoint.open(ServeSettings().model)
    checkpoint.weight_files("text")
    return checkpoint.folder
