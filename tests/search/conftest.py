import pytest

from tests.support import tiny_search


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return tiny_search.embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return tiny_search.reranker(tmp_path_factory.mktemp("reranker"), config={"tie_word_embeddings": True})


@pytest.fixture(scope="session")
def colqwen(tmp_path_factory):
    return tiny_search.late_interaction(tmp_path_factory.mktemp("colqwen"))
