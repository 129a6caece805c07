"""sentence-transformers' own results, and LangChain's from a server of the same model.

It runs in the clients' environment: embedding_clients.py TEXTS.json MODEL URL ..., a URL for each
model. The first text is the query. For each model it prints a line of JSON.
"""

import json
import sys
from pathlib import Path

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer

texts = json.loads(Path(sys.argv[1]).read_text())
for model, url in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
    if model.startswith("cross-encoder/"):
        pairs = [(texts[0], text) for text in texts]
        found = {
            "expected": CrossEncoder(model, device="cpu").predict(pairs, batch_size=2).tolist()
        }
    else:
        client = OpenAIEmbeddings(
            model=model,
            base_url=f"{url}/v1",
            api_key="unused",
            check_embedding_ctx_length=False,
            model_kwargs={"extra_body": {"truncate_prompt_tokens": -1}},
        )
        store = InMemoryVectorStore.from_texts(texts[1:], client)
        found = {
            "expected": SentenceTransformer(model, device="cpu")
            .encode(texts, batch_size=2)
            .tolist(),
            "langchain": client.embed_documents(texts),
            "nearest": store.similarity_search(texts[0], k=1)[0].page_content,
        }
    print(json.dumps({"model": model, **found}))
