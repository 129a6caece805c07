"""/v1/embeddings, /v1/score and /v1/rerank give what transformers does."""

import contextlib
import json

import pytest
import torch

from hexinfer import EngineOptions
from hexinfer.wiring import build_any_engine
from support.pooling import LENGTH, SMALL, TEXTS, TinyPooler, assert_near, unit
from support.prose import PROSE
from support.server import hosting, router_app, tiny_app

DOCUMENTS = TEXTS[:4]


@contextlib.contextmanager
def hosted(tiny):
    engine = build_any_engine(tiny.folder, EngineOptions(**SMALL))
    with contextlib.closing(engine), hosting(tiny_app(engine)) as server:
        yield server


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return TinyPooler(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="module")
def embedder(bert):
    with hosted(bert) as server:
        yield server


def answer(server, path, body=None, status=200):
    found, text = server.ask(path, body)
    assert found == status, text
    return json.loads(text) if status == 200 else json.loads(text)["error"]


def test_openais_client_gets_embeddings_of_texts_and_ids(bert, embedder):
    ids, means = bert.tokenizer(TEXTS)["input_ids"], [bert.hidden(text).mean(0) for text in TEXTS]
    with embedder.client() as client:

        def embed(given, **more):
            response = client.embeddings.create(model="tiny", input=given, **more)
            assert [each.index for each in response.data] == list(range(len(response.data)))
            return torch.tensor([each.embedding for each in response.data]), response.usage

        found, usage = embed(TEXTS)  # the client asks for base64
        assert_near(found, unit(means))
        assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
        assert embed(ids, encoding_format="float")[0].equal(found)
        assert embed(TEXTS[0])[0].equal(found[:1]) and embed(ids[0])[0].equal(found[:1])
        assert_near(embed(TEXTS, dimensions=3)[0], unit(mean[:3] for mean in means))
        many, _ = embed(TEXTS[:2] * 300, encoding_format="float")  # too long for one write
        assert many.equal(found[:2].repeat(300, 1))
    assert embedder.metric("vllm:prompt_tokens_total") >= usage.prompt_tokens
    assert embedder.metric("vllm:num_requests_waiting") == 0


def test_long_text_is_refused_unless_it_may_be_cut(embedder):
    error = answer(embedder, "/v1/embeddings", {"input": ["a", PROSE]}, 400)
    assert error["code"] == "context_length_exceeded" and error["message"].startswith("Prompt 1")
    cut = answer(embedder, "/v1/embeddings", {"input": PROSE, "truncate_prompt_tokens": -1})
    assert cut["usage"]["prompt_tokens"] == LENGTH


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/v1/embeddings", {}, 400, "input"),
        ("/v1/embeddings", {"input": []}, 400, "input"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "2048"),
        ("/v1/embeddings", {"input": [[9, 100_000]]}, 400, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, 400, "embed_dtype"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "tiny"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, 400, "2 queries"),
        ("/v1/chat/completions", {}, 400, "/v1/embeddings"),
        ("/v1/messages", {}, 400, "/v1/embeddings"),
        ("/page/model", None, 400, "/v1/embeddings"),
    ],
)
def test_a_bad_request_is_refused_by_name(embedder, path, body, status, named):
    assert named in answer(embedder, path, body, status)["message"]


def test_the_other_routes_know_the_model(bert, embedder):
    assert answer(embedder, "/v1/models")["data"][0]["max_model_len"] == LENGTH
    assert "/v1/rerank" in answer(embedder, "/openapi.json")["paths"]
    tokens = answer(embedder, "/tokenize", {"prompt": "the keeper"})["tokens"]
    assert tokens == bert.tokenizer("the keeper")["input_ids"]
    assert "the keeper" in answer(embedder, "/detokenize", {"tokens": tokens})["prompt"]


def test_a_reranker_scores_and_ranks_through_the_router(tmp_path):
    tiny = TinyPooler(tmp_path, "bert", "AutoModelForSequenceClassification")
    expected = torch.cat([tiny.run("lamp", text).logits[0] for text in DOCUMENTS]).sigmoid()
    with hosted(tiny) as server, hosting(router_app([server], [server])) as router:
        for keys in (("text_1", "text_2"), ("queries", "documents")):
            data = answer(router, "/v1/score", dict(zip(keys, ("lamp", DOCUMENTS), strict=True)))
            assert_near(torch.tensor([each["score"] for each in data["data"]]), expected)
        body = {"query": "lamp", "documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]], "top_n": 3}
        results = answer(router, "/v1/rerank", body)["results"]
        assert "/v1/rerank" in answer(router, "/v1/embeddings", {"input": "a"}, 400)["message"]
    best = expected.topk(3)
    assert [each["index"] for each in results] == best.indices.tolist()
    assert [each["document"]["text"] for each in results] == [DOCUMENTS[i] for i in best.indices]
    assert_near(torch.tensor([each["relevance_score"] for each in results]), best.values)


def test_a_model_that_generates_says_so(scripted):
    for path in ("/v1/embeddings", "/v1/score", "/rerank"):
        assert "/v1/chat/completions" in answer(scripted, path, {}, 400)["message"]
