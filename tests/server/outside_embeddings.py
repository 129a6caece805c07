"""Published models against sentence-transformers, and LangChain. scripts/test-clients runs this."""

import contextlib
import json
from pathlib import Path

import torch

from hexinfer import LLM, EngineOptions
from hexinfer.server.app import build_app
from hexinfer.server.settings import ServerSettings
from hexinfer.wiring import build_any_engine
from support.clients import run
from support.pooling import SMALL, TEXTS, assert_near, embeddings, scores
from support.prose import PROSE
from support.server import hosting

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    RERANKER,
]
QUERY, ANSWER = "What do pandas eat?", "The giant panda feeds almost wholly on bamboo."
FOREIGN = "Wo ist der Leuchtturm? Где маяк? 灯台はどこですか 🙂"
INPUTS = [QUERY, ANSWER, FOREIGN, *TEXTS, *PROSE.splitlines()[:5], PROSE]
CUT = {"truncate_prompt_tokens": -1}


def test_four_models_equal_sentence_transformers_and_serve_langchain(tmp_path):
    (texts := tmp_path / "texts.json").write_text(json.dumps(INPUTS))
    with contextlib.ExitStack() as stack:
        arguments = []
        for model in MODELS:
            engine = build_any_engine(model, EngineOptions(**SMALL))
            stack.callback(engine.close)
            app = build_app(engine, ServerSettings(model=model, names=[model]))
            arguments += [model, stack.enter_context(hosting(app)).url]
        program = Path(__file__).with_name("embedding_clients.py")
        output = run(tmp_path, "python", program, texts, *arguments)
    results = [json.loads(line) for line in output.splitlines() if line.startswith('{"model"')]
    assert [result["model"] for result in results] == MODELS
    for result in results:
        model, expected = result["model"], torch.tensor(result["expected"])
        if model == RERANKER:
            with LLM(model, **SMALL) as llm:
                found = scores(llm, QUERY, INPUTS, **CUT)
        else:
            assert result["nearest"] == ANSWER
            found = torch.tensor(result["langchain"])
            with LLM(model, quantization="w8a8", **SMALL) as llm:
                cosines = torch.cosine_similarity(embeddings(llm, INPUTS, **CUT), expected)
            print(f"{model} in W8A8: cosines from {cosines.min():.4f}, mean {cosines.mean():.4f}")
            assert cosines.mean() >= 0.998
        print(f"{model}: off by at most {(found - expected).abs().max():.1e}")
        assert_near(found, expected)
