"""`/tokenize` and `/detokenize`."""

from ...domain import RequestError
from ...ports import OpenTokenizer
from ..http.bodies import checked_body
from ..prompts import PromptReader, TextReader
from ..schema import JsonObject
from .chat import read_conversation
from .schema import DetokenizeBody, TokenizeChat, TokenizeText


def tokenize(values: JsonObject, reader: PromptReader) -> JsonObject:
    if "messages" not in values:
        return tokenize_text(values, reader)
    body = checked_body(TokenizeChat, values, reader.settings)
    return _tokens(reader.chat_text(read_conversation(body, body.tools)), body, reader)


def tokenize_text(values: JsonObject, reader: TextReader) -> JsonObject:
    body = checked_body(TokenizeText, values, reader.settings)
    return _tokens(body.prompt, body, reader)


def _tokens(text: str, body: TokenizeChat | TokenizeText, reader: TextReader) -> JsonObject:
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


def detokenize(values: JsonObject, reader: TextReader) -> JsonObject:
    tokens = checked_body(DetokenizeBody, values, reader.settings).tokens
    plan = reader.engine.plan
    # Decoding holds the GIL, so its length is bounded.
    if len(tokens) > (limit := max(plan.max_model_len, 1 << 17)):
        raise RequestError(f"Send at most {limit} tokens in one request.")
    if tokens and not 0 <= min(tokens) <= max(tokens) < plan.model.vocab_size:
        raise RequestError(f"Token ids run from 0 to {plan.model.vocab_size - 1}.")
    return {"prompt": reader.tokenizer.decode(tokens)}
