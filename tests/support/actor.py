"""An engine whose model says what a test tells it to, wherever its grammar allows."""

from tokenizers import Tokenizer

from hexinfer import EngineOptions
from hexinfer.domain.chat.formats import GENERAL
from hexinfer.engine import AsyncEngine
from hexinfer.wiring import build_engine
from support.logits import Ventriloquist
from support.models import save_byte_tokenizer, save_tiny_model


def save_tagged_model(folder, context):
    """Its tags are special tokens, and its template knows nothing of tools."""
    save_tiny_model(folder, max_position_embeddings=context)
    save_byte_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def call(name, **arguments):
    return GENERAL.write([(name, arguments)])


class Actor:
    def __init__(self, model, cache="16MiB"):
        self._speaker = Ventriloquist()
        options = EngineOptions(threads=1, kv_cache_memory_bytes=cache)
        self.engine = AsyncEngine(build_engine(model, options, adapters=[self._speaker]))
        self.prompts = []
        """The text of each request's, in order."""
        submit = self.engine.submit

        def noting(request, receive):
            self.prompts.append(request.text)
            return submit(request, receive)

        self.engine.submit = noting

    def will_say(self, text):
        """With no text, the model speaks for itself."""
        ids = self.engine.engine.tokenizer.encode(f"{text}</s>", add_special_tokens=False)
        self._speaker.script = ids if text else []

    def close(self):
        self.engine.close()
