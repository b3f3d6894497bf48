import pytest
from hypothesis import settings
from transformers.utils import logging

from tests.support import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
logging.disable_progress_bar()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.idefics3(tmp_path_factory.mktemp("idefics3"))
