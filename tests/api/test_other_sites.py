"""A server with no API key must not serve other sites' pages, or show private uploads to the network."""

import pytest

from chiasm_core.settings import Api
from chiasm_gateway.access import files_url
from tests.support.requests import user


def status(client, **headers):
    return client.post(user("Hello"), max_tokens=1, headers=headers).status_code


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://elsewhere.example"},
        {"origin": "null"},
        {"origin": ""},
        {"origin": "http://localhost:3000", "host": "localhost:8000"},
        {"origin": "http://rebound.example:8000", "host": "rebound.example:8000"},
        {"host": "localhost.rebound.example"},
        {"host": "127.0.0.1.rebound.example"},
        {"host": "[::1"},
    ],
    ids=str,
)
def test_another_sites_page_is_refused_on_every_route_but_the_probes(client, headers):
    for path, methods in client.http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            reply = client.http.request(method, path, headers=headers)
            assert reply.status_code == (200 if path in ("/health", "/ready", "/metrics") else 403), path


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST.", "app.localhost", "[::1]:80", "192.0.2.7:8000"])
def test_the_playground_works_under_localhost_and_any_address(client, host):
    assert status(client, host=host, origin=f"http://{host}") == 200


def test_the_refusal_names_the_flag_that_admits_a_proxy_or_a_page(client):
    def message(**headers):
        return client.http.get("/v1/models", headers=headers).json()["error"]["message"]

    assert "--allowed-hosts" in message(host="chat.example")
    assert "--allowed-origins" in message(origin="https://app.example")
    told = client.stack.gateway(allowed_hosts="chat.example:8443", allowed_origins="https://App.example/")
    assert status(told, host="chat.example") == status(told, origin="https://chat.example:8443") == 200
    assert status(told, origin="https://app.example") == 200
    assert status(told, host="app.example") == status(told, origin="https://other.example") == 403


def test_allowing_every_host_does_not_allow_every_origin(client):
    told = client.stack.gateway(allowed_hosts="*")
    assert [status(told, host="a.example"), status(told, origin="https://a.example")] == [200, 403]


def test_a_server_with_a_key_answers_under_any_name(client):
    keyed = client.stack.gateway(api_key="secret")
    assert status(keyed, host="a.example", origin="https://b.example", authorization="Bearer secret") == 200


def test_a_keyless_server_on_the_network_does_not_share_the_private_folder_of_uploads():
    private = files_url(Api())
    assert private.endswith("/chiasm/files")
    for settings in ({"host": "localhost"}, {"host": "::1"}, {"host": "0.0.0.0", "api_key": "secret"}):
        assert files_url(Api(**settings)) == private
    for host in ("0.0.0.0", "::", "192.0.2.7"):
        assert not files_url(Api(host=host)).startswith(private)
        assert files_url(Api(host=host, files_url=private)) == private
