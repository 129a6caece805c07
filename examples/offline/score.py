"""Rank passages against a question with a cross-encoder."""

from hexinfer import LLM

passages = ["Bread needs flour and water.", "The Danube flows through Vienna."]
llm = LLM(model="cross-encoder/ms-marco-MiniLM-L6-v2", runner="pooling")
scores = [result.outputs.score for result in llm.score("Which river is Vienna on?", passages)]
for score, passage in sorted(zip(scores, passages, strict=True), reverse=True):
    print(f"{score:.3f} {passage}")
