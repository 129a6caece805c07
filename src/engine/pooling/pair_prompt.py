"""The one text in which a causal reranker reads a query and a document."""

from ...ports import Tokenizer

_TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
# Qwen3-Reranker was trained on these words.
_SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def qwen_prompt(instruction: str, query: str, document: str) -> str:
    """A query that opens a turn has been formatted by the caller, as vLLM's scripts do."""
    if query.startswith(_TURN_START):
        return query + document
    return (
        f"{_TURN_START}system\n{_SYSTEM}{TURN_END}\n{_TURN_START}user\n"
        f"<Instruct>: {instruction or _INSTRUCTION}\n<Query>: {query}\n<Document>: {document}"
        f"{TURN_END}\n{_TURN_START}assistant\n<think>\n\n</think>\n\n"
    )


def templated_prompt(
    tokenizer: Tokenizer, template: str | None, instruction: str, query: str, document: str
) -> str:
    """With the roles that vLLM and sentence-transformers give a reranker's chat template."""
    turns = [("system", instruction)] * bool(instruction)
    turns += [("query", query), ("document", document)]
    messages = [{"role": role, "content": text} for role, text in turns]
    return tokenizer.render_chat(messages, template=template, variables={})
