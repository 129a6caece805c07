"""Turn sentences into vectors."""

from hexinfer import LLM

sentences = ["The cat sleeps on the sofa.", "Interest rates rose in March."]
llm = LLM(model="sentence-transformers/all-MiniLM-L6-v2", runner="pooling")
for sentence, result in zip(sentences, llm.embed(sentences), strict=True):
    vector = result.outputs.embedding
    print(f"{sentence} {len(vector)} numbers, from {vector[0]:.4f}")
