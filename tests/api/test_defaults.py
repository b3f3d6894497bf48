import json

import pytest

from chiasm_core.errors import SetupError
from chiasm_core.settings import Api
from chiasm_gateway.serving.model import load_model
from tests.support import tiny
from tests.support.requests import user
from tests.support.stack import served


def recommending(folder, **settings):
    file = tiny.idefics3(folder) / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


def test_the_checkpoints_settings_hold_where_a_request_is_silent(tmp_path):
    def sampling(client, route="chat/completions", **fields):
        body = {"messages": [user("Go.")], "max_tokens": 1, "input": "Go.", "max_output_tokens": 1} | fields
        assert client.http.post(f"/v1/{route}", json=body).status_code == 200
        used = client.stack.sequences[-1].sampling
        return used.temperature, used.top_k, used.top_p, used.repetition_penalty

    with served(
        recommending(tmp_path, temperature=0.6, top_k=20, top_p=None, repetition_penalty=1.05)
    ) as client:
        assert sampling(client) == sampling(client, "responses", temperature=None) == (0.6, 20, 1, 1.05)
        assert sampling(client, temperature=1, top_k=0) == (1, 0, 1, 1.05)
        assert sampling(client.stack.gateway(generation_config="none")) == (1, 0, 1, 1)


def test_a_setting_that_no_request_could_have_is_refused_at_start(tmp_path):
    with pytest.raises(SetupError, match=r"top_p to 7.*--generation-config none"):
        load_model(Api(model=str(recommending(tmp_path, top_p=7))))
