"""A user's own tokenizer: the `Tokenizer` protocol, and nothing of `OpenTokenizer`."""


class ClosedTokenizer:
    def __init__(self, tokenizer):
        for name in ("vocabulary", "special_ids", "end_id", "encode", "decode", "render_chat"):
            setattr(self, name, getattr(tokenizer, name))
