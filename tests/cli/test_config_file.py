"""Several models on a command line, and --config FILE."""

import pytest

from chiasm_core.served_models import each_model
from tests.cli.test_flags import typed  # noqa: F401

FILE = """\
port: 9000
api-key: [alice:0123, 0123]
max_model_len: 8k
enforce-eager: true
enable-expert-parallel: false
no-kernels: yes
models:
  - &first
    model: org/eyes
    served-model-name: eyes
    revision: 1.10
    gpu-memory-utilization: 0.6
    mm-processor-kwargs: {max_pixels: 1024}
    lora: {tuned: org/tuned}
    decoder-urls: [http://eyes:8002]
  - <<: *first
    served-model-name: [7]
    lora:
    max-model-len: null
    decoders: 2
  - org/words
"""


@pytest.fixture
def run(typed, tmp_path):  # noqa: F811
    def run(line, text=FILE, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return typed(f"{line} --config {tmp_path}/c.yaml" if text else line)

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_model_gets_its_entry_over_the_flags_over_the_top_of_the_file(run, encoding):
    settings, said = run("serve --port 9001 --decoders 3", FILE.replace("\n", "\r\n"), encoding)
    eyes, seven, words = each_model(settings)
    assert (settings.port, settings.api_key, words.kernels) == (9001, ["alice:0123", "0123"], False)
    assert [own.model_names for own in (eyes, seven, words)] == [["eyes"], ["7"], ["org/words"]]
    assert [own.max_model_len for own in (eyes, seven, words)] == [8000, None, 8000]
    assert [own.decoders for own in (eyes, seven, words)] == [3, 2, 3]
    assert (eyes.revision, eyes.memory_fraction, words.memory_fraction) == ("1.10", 0.6, 0.9)
    assert (eyes.lora, seven.lora) == ({"tuned": "org/tuned"}, {})
    assert seven.mm_processor_kwargs == {"max_pixels": 1024}
    assert "max_sequences" not in words.model_fields_set  # so that a GPU still raises its default
    assert said.startswith("chiasm: --enforce-eager is not needed")


def test_one_file_serves_every_command_and_a_name_picks_its_entry(run):
    assert [str(url) for url in each_model(run("gateway")[0])[0].decoder_urls] == ["http://eyes:8002/"]
    encoder = run("encoder eyes")[0]
    assert (encoder.model, encoder.revision, encoder.models) == ("org/eyes", "1.10", [])
    assert [own.decoders for own in each_model(run("decoder org/words 7")[0])] == [1, 2]


def test_several_models_can_be_named_on_the_command_line(run):
    for line in (
        "serve a/b c/d --dtype half",
        "serve --dtype half a/b c/d",
        "serve --api-key=k --dtype half a/b c/d",
    ):
        assert [(own.model, own.dtype) for own in each_model(run(line, "")[0])] == [
            ("a/b", "float16"),
            ("c/d", "float16"),
        ]


@pytest.mark.parametrize(
    ("line", "text", "words"),
    [
        ("serve a/b a/b", "", "Two models or adapters are called a/b"),
        ("serve a/b c/d --served-model-name x", "", "unclear which one --served-model-name is for"),
        ("encoder a/b c/d", "", "`chiasm encoder` takes one model"),
        ("serve --api-key hunter2 a/b c/d", "", "after --api-key"),
        ("serve a/b --api-key hunter2 c/d", "", "after --api-key"),
        ("serve --api-key=hunter1 hunter/2 a/b", "", "after --api-key"),
        ("serve --secret hunter1 hunter2 a/b", "", "after --secret"),
        ("serve a/b --api-key hunter1 --share-caches hunter2", "", "too many"),
        ("serve --config missing.yaml", "", "cannot read missing.yaml"),
        ("encoder a/b", "models: [c/d, e/f]", "does not name one entry"),
        (
            "serve",
            "port: 1\nmax-modle-len: 9",
            "line 2: there is no flag max-modle-len. Did you mean max-model",
        ),
        ("serve", "max-model-len: 1\nmax_model_len: 2", "line 2: max_model_len is given twice"),
        ("serve", "api-key:hunter2", "line 1: expected lines such as"),
        ("serve", "port: 1\napi-key: *hunter2", "line 2: this is not valid YAML"),
        ("serve", "api-key:\n  - alice: hunter2", "line 2: expected a list of words"),
        ("serve", "api-key: \u201chunter2\u201d", "curly quotes"),
        ("serve", "# nothing\n", "is empty"),
        ("serve", "port: 1\napi-key:\n", "line 2: api-key has no value"),
        ("serve", "models:\n- model: a/b\n\xa0\xa0dtype: half", "line 3: replace the no-break space"),
        ("serve", "models:\n\t- a/b", "line 2: this is not valid YAML"),
        ("serve", "model: a/b\nmodels: [c/d]", "both `model` and `models`"),
        ("serve", "models: [{dtype: half}]", "needs a `model`"),
        ("serve", "models: [{model: a/b, api-key: hunter2}]", "--api-key is for the whole server"),
        ("serve", "models: [{model: a/b, decoders: 0}]", "--decoders of a/b"),
    ],
)
def test_an_unclear_list_of_models_or_file_is_refused_in_one_line_without_its_keys(run, line, text, words):
    status, said = run(line, text)
    assert (status, said.count("\n")) == (2, 1) and words in said and "hunter" not in said
