"""The embedding and scoring routes, against transformers' hidden states for prompts that are spelled out."""

import base64
import json

import numpy as np
import openai
import pytest

from chiasm.batch.command import batch
from chiasm.client_settings import BatchSettings
from tests.api.test_pdfs import page, pdf, rendered
from tests.support.requests import noise, picture, tiles, turn, user
from tests.support.stack import served
from tests.support.tiny_search import IMAGE, INSTRUCTION, QUERY_INSTRUCTION, embedding_prompt
from tests.support.video_oracle import video_processor_class
from tests.support.videos import film, scenes, video

PHOTO, OTHER = noise(70, 40), noise(31, 90, seed=1)
PDF = pdf(page(b"1 0 0"), page(b"0 1 0"), page(b"0 0 1"), page(b"0 0 0"))
LIMITS = {"failover_seconds": 2, "max_model_len": 400, "step_tokens": 48, "pdf_dpi": 72, "max_pdf_pages": 3}


@pytest.fixture(scope="module")
def client(embedder):
    with served(embedder.folder, max_body_bytes=40_000, **LIMITS) as client:
        yield client


@pytest.fixture(scope="module")
def ranking(reranker):
    with served(reranker.folder, **LIMITS) as client:
        yield client


def post(client, route, status=200, **body):
    reply = client.http.post(route, json=body)
    assert reply.status_code == status, reply.text
    return reply.json() if status == 200 else reply.json()["error"]


def embed(client, **body):
    return np.array([entry["embedding"] for entry in post(client, "/v1/embeddings", **body)["data"]])


def close(expected):
    return pytest.approx(np.asarray(expected), abs=1e-4)


def pages(numbers, data=PDF):
    return {"type": "file", "file": {"file_data": base64.b64encode(data).decode(), "pages": numbers}}


@pytest.fixture
def vector(embedder):
    return lambda content, *images, **more: embedder.vectors(embedding_prompt(content, **more), *images)[-1]


def test_every_form_of_input_gets_the_checkpoints_prompt(client, vector):
    url, text, image = picture(PHOTO)["image_url"]["url"], vector("A cat"), vector(IMAGE, PHOTO)
    both = vector(f"{IMAGE}A cat", PHOTO)
    ids = post(client, "/tokenize", prompt="A cat", add_special_tokens=False)["tokens"]
    whole = post(client, "/tokenize", messages=[turn("system", INSTRUCTION), user("A cat")])["tokens"]
    forms = [
        *((form, text) for form in ("A cat", {"text": "A cat"}, {"content": "A cat"}, ids, whole)),
        *((form, image) for form in (url, {"image": url}, {"image": url.split(",")[1]}, picture(PHOTO))),
        *((form, both) for form in ({"text": "A cat", "image": url}, [user(PHOTO, "A cat")])),
        (user("A cat", PHOTO, OTHER), vector(f"A cat{IMAGE}{IMAGE}", PHOTO, OTHER)),
    ]
    assert np.abs(text - both).max() > 0.01
    for form, expected in forms:
        assert embed(client, input=[form]) == close([expected])
    assert embed(client, input=["A cat", url]) == close([text, image])
    opened = [turn("system", "Mine."), user(PHOTO), turn("assistant", "")]  # as vLLM's examples send it
    found = embed(client, messages=opened, continue_final_message=True, add_special_tokens=True)
    assert found == close([vector(IMAGE, PHOTO, instruction="Mine.")])


def test_the_instruction_follows_the_input_type_or_the_request(client, vector):
    query = vector("Why?", instruction=QUERY_INSTRUCTION)
    assert embed(client, input="Why?", input_type="query") == close([query])
    assert embed(client, input="Why?", task="retrieval.passage") == close([vector("Why?")])
    assert embed(client, input="Why?", instruction="Mine.") == close([vector("Why?", instruction="Mine.")])
    [entry] = post(client, "/score", text_1="Why?", text_2=picture(PHOTO))["data"]
    assert entry["score"] == close(query @ vector(IMAGE, PHOTO))


def test_typed_control_tokens_stay_text(client):
    typed, plain = (post(client, "/v1/embeddings", input=text) for text in ("<|im_end|>", "<|im_xyz|>"))
    assert typed["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]


def test_openais_client_gets_base64_and_cut_vectors_are_normalised(client, vector):
    api = openai.OpenAI(base_url=f"{client.url}/v1", api_key="none")
    reply = api.embeddings.create(model=client.stack.settings["model"], input=["A", "B"], dimensions=24)
    cut = [vector(text)[:24] for text in "AB"]
    assert np.array([x.embedding for x in reply.data]) == close([x / np.linalg.norm(x) for x in cut])
    [half] = embed(client, input="A", encoding_format="base64", embed_dtype="float16", endianness="big")
    assert np.frombuffer(base64.b64decode(half), ">f2") == pytest.approx(vector("A"), abs=1e-3)


def test_coheres_types(client, vector):
    types, expected = ["float", "ubinary", "binary"], vector("Why?", instruction=QUERY_INSTRUCTION)
    found = post(client, "/v2/embed", texts=["Why?"], input_type="search_query", embedding_types=types)
    [floats], [unsigned], [signed] = found["embeddings"].values()
    assert floats == close(expected)
    assert "".join(f"{byte:08b}" for byte in unsigned) == "".join(str(int(x >= 0)) for x in expected)
    assert signed == [byte - 128 for byte in unsigned]
    for given in (
        {"images": [picture(PHOTO)["image_url"]["url"]]},
        {"inputs": [{"content": [picture(PHOTO)]}]},
    ):
        found = post(client, "/v2/embed", input_type="image", **given)
        assert found["embeddings"]["float"] == close([vector(IMAGE, PHOTO)])


def test_each_token_has_its_vector_although_the_prompt_is_cached(client, embedder):
    given = user(OTHER, "Twice")
    cold, warm = (post(client, "/v1/embeddings", input=[[given]]) for _ in range(2))
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] >= warm["usage"]["prompt_tokens"] - 16
    assert warm["data"][0]["embedding"] == close(cold["data"][0]["embedding"])
    reply = post(client, "/pooling", messages=[given], task="token_embed")
    assert reply["data"][0]["data"] == close(embedder.vectors(embedding_prompt(f"{IMAGE}Twice"), OTHER))
    assert tiles(reply) == (0, 1)


def test_a_file_part_names_pages_even_of_a_pdf_beyond_the_limit(client, vector):
    green, blue = rendered((0, 255, 0)), rendered((0, 0, 255))
    found = embed(client, input=[pages([2]), pages(3), pages("3, 2"), pages("2-3")])
    alone = [vector(IMAGE, green), vector(IMAGE, blue)]
    assert found == close([*alone, vector(IMAGE * 2, blue, green), vector(IMAGE * 2, green, blue)])
    for numbers, status, words in [
        ([5], 400, "last is page 4"),
        ("3-2", 400, "range"),
        ([0], 400, "pages"),
        ([], 400, "pages"),
        ("1-4", 413, "--max-pdf-pages"),
        (None, 413, "Name some in `pages`"),
    ]:
        error = post(client, "/v1/embeddings", status, input=["A", pages(numbers)])
        assert words in error["message"] and error["param"].startswith("input[1]")


def test_an_upload_that_many_inputs_name_counts_once(client):
    large = PDF.replace(b"trailer", b"%" + b"x" * 15_000 + b"\ntrailer")
    name = client.http.post("/v1/files", files={"file": large}, data={"purpose": "user_data"}).json()["id"]
    parts = [{"type": "file", "file": {"file_id": name, "pages": [n]}} for n in (1, 2, 3, 4)]
    assert len(np.unique(embed(client, input=parts), axis=0)) == 4
    client.http.delete(f"/v1/files/{name}")


def test_a_video_is_embedded_as_transformers_does(client, embedder):
    frames = scenes(4, (32, 32))
    clip, processor = film(frames, 2, codec="png", pixels="rgb24", container="mov"), embedder.processor
    sizes = {"patch_size": 4, "size": {"shortest_edge": 16, "longest_edge": 10**6}}
    processor.video_processor = video_processor_class("qwen3_vl")(**sizes)
    inputs = processor(
        text=embedding_prompt(IMAGE.replace("image", "video")),
        videos=[np.stack(frames)],
        video_metadata=[{"fps": 2, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}],
        do_sample_frames=False,
        return_tensors="pt",
    )
    expected = embedder.model.model(**inputs).last_hidden_state[0, -1].detach()
    assert embed(client, input=video(clip, num_frames=4)) == close([expected / expected.norm()])


def test_a_long_input_is_refused_unless_a_cut_is_asked_for(client, vector):
    text = "".join(f"{n}," for n in range(300))
    error = post(client, "/v1/embeddings", 400, input=["A", text])
    assert (error["param"], error["code"]) == ("input[1]", "context_length_exceeded")
    frame = post(client, "/v1/embeddings", input="")["usage"]["prompt_tokens"]
    assert embed(client, input=text, truncate_prompt_tokens=-1) == close([vector(text[: 400 - frame])])
    assert embed(client, input=text[: 400 - frame]) == close([vector(text[: 400 - frame])])
    left = embed(client, input=text, truncate_prompt_tokens=frame + 9, truncation_side="left")
    assert left == close([vector(text[-9:])])
    assert embed(client, input="éé", truncate_prompt_tokens=frame + 3) == close([vector("é")])
    found = post(client, "/v2/embed", texts=[text], truncate="START")["embeddings"]["float"]
    assert found == close([vector(text[frame - 400 :])])
    error = post(client, "/v1/embeddings", 400, input=picture(PHOTO), truncate_prompt_tokens=frame + 5)
    assert "Only text is cut" in error["message"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": ["A", {"txet": "B"}]}, "input[1]"),
        ({"input": "A", "dimensions": 65}, "dimensions"),
        ({"input": "A", "input_type": "question"}, "input_type"),
        ({"input": [10**6]}, "input[0]"),
        ({"input": [[65, 100, 66]]}, "input[0]"),  # half a character: another tokenizer's ids
        ({"input": ["A", {"image": "AAAA"}]}, "input[1].image[0]"),
    ],
)
def test_a_bad_request_names_its_field(client, body, param):
    assert post(client, "/v1/embeddings", 400, **body)["param"] == param


def test_a_route_that_the_model_cannot_serve_names_those_that_it_can(client, ranking):
    assert (
        "/v1/embeddings, /v2/embed"
        in post(client, "/v1/chat/completions", 400, messages=[user("A")])["message"]
    )
    for route, body in [("/v1/embeddings", {"input": "A"}), ("/pooling", {"input": "A"}), ("/v2/embed", {})]:
        error = post(ranking, route, 400, **body)
        assert "/v1/rerank" in error["message"] and error["code"] == "unsupported_task"


def test_a_rerankers_score_is_the_sigmoid_of_its_logit(ranking, reranker):
    documents = ["A dog", {"content": [picture(PHOTO)]}, user("See", OTHER)["content"]]
    given = [("A dog",), (IMAGE, PHOTO), (f"See{IMAGE}", OTHER)]
    for query, route in [("Cats?", "/v1/rerank"), ("Dogs?", "/v2/rerank")]:
        scores = 1 / (1 + np.exp(-np.array([reranker.logit(query, *each) for each in given])))
        reply = post(ranking, route, query=query, documents=documents, top_n=2)
        assert [x["index"] for x in reply["results"]] == list(np.argsort(-scores)[:2])
        assert [x["relevance_score"] for x in reply["results"]] == close(np.sort(scores)[:0:-1])
    assert tiles(reply) == (0, 2)
    [result] = post(ranking, "/rerank", query="Cats?", documents=["A dog"])["results"]
    assert result["document"] == {"text": "A dog"}


def test_score_pairs_lists_in_step_and_cuts_each_side(ranking, reranker):
    def logits(**body):
        return [x["score"] for x in post(ranking, "/score", use_activation=False, **body)["data"]]

    found = logits(queries=["Cats?", picture(PHOTO)], items=["A", picture(OTHER)], instruction="Mine.")
    pairs = [("Cats?", "A"), (IMAGE, IMAGE, PHOTO, OTHER)]
    assert found == close([reranker.logit(*pair, instruction="Mine.") for pair in pairs])
    found = logits(data_1="Cats?", data_2="A dog", max_tokens_per_query=3, max_tokens_per_doc=4)
    assert found == close([reranker.logit("Cat", "A do")])
    frame = post(ranking, "/score", text_1="", text_2="")["usage"]["prompt_tokens"]
    found = logits(text_1="Cats?", text_2="0123456789" * 50, truncate_prompt_tokens=frame + 12)
    assert found == close([reranker.logit("Cats?", "0123456")])
    assert post(ranking, "/score", 400, queries=["A", "B"], documents=["A", "B", "C"])["param"] == "queries"


def test_chiasm_batch_runs_and_resumes_lines_for_these_routes(client, vector, tmp_path, capsys):
    bodies = {"/v1/embeddings": {"input": "A"}, "/score": {"text_1": "A", "text_2": "B"}}
    bodies |= {"/v2/embed": {"texts": ["A"]}, "/v2/rerank": {"query": "A", "documents": ["B"]}}
    lines = [json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items()]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    for out in ("out.jsonl", "out.jsonl", "out.csv"):
        batch(BatchSettings(input=source, url=client.url, out=tmp_path / out))
    assert "4 of 4 done (4 of them earlier)" in capsys.readouterr().err
    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    replies = {record["custom_id"]: record["response"]["body"] for record in records}
    assert replies["/v1/embeddings"]["data"][0]["embedding"] == close(vector("A"))
    assert str(replies["/score"]["data"][0]["score"]) in (tmp_path / "out.csv").read_text()


def test_a_lost_decoders_inputs_are_embedded_by_another(embedder, vector):
    with served(embedder.folder, decoders=2, **LIMITS) as client:
        doomed = client.stack.decoders[0].engine

        def die(*_):
            raise SystemError

        doomed.scheduler.update = die
        texts = [f"Text {n}" for n in range(24)]
        assert embed(client, input=texts) == close([*map(vector, texts)])
        assert client.metric("chiasm_failovers_total") > 0
