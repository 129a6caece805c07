"""transformers' tokenizers, in a process of their own.

It ignores PYTHONPATH, so hexinfer can be tested on library versions that transformers rejects.
"""

import contextlib
import inspect
import json
import re
import subprocess
import sys


@contextlib.contextmanager
def tokenizer_oracle():
    """Yields a function that calls one of those below by name."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-I", __file__], **pipes) as process:

        def ask(*call):
            print(json.dumps(call), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def behaviour(folder, texts, chats):
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        ids = [tokenizer.encode(text) for text in texts]
        return {
            "ids": ids,
            "texts": [tokenizer.decode(each, clean_up_tokenization_spaces=False) for each in ids],
            "chats": [tokenizer.apply_chat_template(**chat, return_dict=False) for chat in chats],
            "end": tokenizer.eos_token_id,
            "size": len(tokenizer),
        }
    except Exception as error:
        return {"error": repr(error)}


def settings(class_names):
    """Every keyword that the constructors of these classes take."""
    import transformers

    found = set()
    for name in class_names:
        constructor = getattr(transformers, name).__init__
        found |= {*inspect.signature(constructor).parameters}
        found |= {*re.findall(r'kwargs\.(?:get|pop)\(\s*"(\w+)"', inspect.getsource(constructor))}
    return sorted(found - {"self", "args", "kwargs"})


def usual_classes(model_types):
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    return {name: TOKENIZER_MAPPING_NAMES.get(name) for name in model_types}


if __name__ == "__main__":
    sys.modules["torch"] = None  # tokenizers do not need it, and it takes seconds to import
    import transformers

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(globals()[function](*arguments)), flush=True)
