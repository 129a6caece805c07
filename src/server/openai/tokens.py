"""`/tokenize` and `/detokenize`."""

from ...domain import RequestError
from ...ports import OpenTokenizer
from ..http.bodies import checked_body
from ..prompts import PromptReader
from ..schema import JsonObject
from .chat import read_conversation
from .schema import DetokenizeBody, TokenizeChat, TokenizeText


def tokenize(values: JsonObject, reader: PromptReader) -> JsonObject:
    body: TokenizeChat | TokenizeText
    if "messages" in values:
        body = checked_body(TokenizeChat, values, reader.settings)
        text = reader.render(read_conversation(body, body.tools)).text
    else:
        body = checked_body(TokenizeText, values, reader.settings)
        text = body.prompt
    tokens = reader.encode(text, add_special_tokens=body.add_special_tokens)
    pieces = None
    if body.return_token_strs and isinstance(tokenizer := reader.tokenizer, OpenTokenizer):
        pieces = [tokenizer.piece(token) for token in tokens]
    return {
        "count": len(tokens),
        "max_model_len": reader.engine.plan.max_model_len,
        "tokens": tokens,
        "token_strs": pieces,
    }


def detokenize(values: JsonObject, reader: PromptReader) -> JsonObject:
    tokens = checked_body(DetokenizeBody, values, reader.settings).tokens
    plan = reader.engine.plan
    # Decoding holds the GIL, so its length is bounded.
    if len(tokens) > (limit := max(plan.max_model_len, 1 << 17)):
        raise RequestError(f"Send at most {limit} tokens in one request.")
    if tokens and not 0 <= min(tokens) <= max(tokens) < plan.model.vocab_size:
        raise RequestError(f"Token ids run from 0 to {plan.model.vocab_size - 1}.")
    return {"prompt": reader.tokenizer.decode(tokens)}
