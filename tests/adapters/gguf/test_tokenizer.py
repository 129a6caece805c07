"""A file's tokenizer gives the ids of the one that it was converted from."""

import io
import json

import pytest
import sentencepiece

from hexinfer import LLM, SamplingParams
from hexinfer.adapters.io.gguf import GGUFModel
from hexinfer.adapters.io.gguf.pre_tokenizers import PRE_TOKENIZERS
from hexinfer.domain import StructuredOutputsParams
from support.gguf_files import BYTE_TOKENS, llama, write_gguf
from support.models import SMOLLM_135M
from support.prose import PROSE

TEXTS = [
    "",
    " leading,  double   and trailing \t\n\n \r\n  ",
    "def f(x):\n    if x>=1234567.5:\n\t\treturn {'a': x**2}  # it's DON'T\n",
    "Привет, мир! 你好，世界。こんにちは 안녕 مرحبا नमस्ते ไทย",  # noqa: RUF001
    "caf\u00e9 cafe\u0301 \u00b2\u0663 \U0001f469\u200d\U0001f4bb\u00a0\u3000\0",
    PROSE[:2000],
]


def tokenizer_of(folder, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return GGUFModel(str(write_gguf(folder / "m.gguf", metadata))).tokenizer()


def converted(folder, source, pre):
    """The keys that llama.cpp writes for a byte-level BPE."""
    added = {i: 3 if each.special else 4 for i, each in source.added_tokens_decoder.items()}
    merges = json.loads(source.backend_tokenizer.to_str())["model"]["merges"]
    return tokenizer_of(
        folder,
        model="gpt2",
        pre=pre,
        tokens=[*source.convert_ids_to_tokens(range(len(source))), "[PAD]"],
        token_type=[*(added.get(i, 1) for i in range(len(source))), 5],
        merges=[" ".join(pair) for pair in merges],
    )


@pytest.mark.parametrize("pre", ["smollm", "qwen2", "qwen35", "gpt-2"])
def test_byte_level_ids_equal_transformers(tmp_path, pre):
    import transformers
    from huggingface_hub import hf_hub_download

    if pre == "smollm":
        file = hf_hub_download(SMOLLM_135M, "tokenizer.json")
        source = transformers.TokenizersBackend(tokenizer_file=file)
    else:
        name = {"qwen2": "Qwen2", "qwen35": "Qwen3_5", "gpt-2": "GPT2"}[pre]
        source = getattr(transformers, f"{name}Tokenizer")().train_new_from_iterator(TEXTS * 2, 900)
    ours = converted(tmp_path, source, pre)
    assert ours.vocabulary == len(source)
    for text in (*TEXTS, "a<|endoftext|> b"):
        ids = source.encode(text, add_special_tokens=False)
        assert ours.encode(text, add_special_tokens=True) == ids
        assert ours.decode(ids) == source.backend_tokenizer.decode(ids, skip_special_tokens=False)


def test_gemma_4s_ids_equal_transformers(tmp_path):
    import transformers

    spare = [f"<0x{byte:02X}>" for byte in range(256)]
    trained = transformers.GemmaTokenizer().train_new_from_iterator(TEXTS[1:3] * 2, 200)
    model = json.loads(trained.backend_tokenizer.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), *spare]
    merges = [tuple(pair) for pair in model["merges"]]
    source = transformers.GemmaTokenizer({text: i for i, text in enumerate(tokens)}, merges)
    ours = tokenizer_of(tmp_path, model="gemma4", tokens=tokens, merges=[*map(" ".join, merges)])
    for text in TEXTS:
        ids = source.encode(text, add_special_tokens=False)
        assert ours.encode(text, add_special_tokens=False) == ids
        assert ours.decode(ids) == text


def test_no_pre_tokenizer_loses_text(tmp_path):
    keys = {key.rpartition(".")[2]: value for key, value in BYTE_TOKENS.items()}
    text = "".join(TEXTS[:4])
    for pre in PRE_TOKENIZERS:
        tokenizer = tokenizer_of(tmp_path, **keys | {"pre": pre})
        assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_ids_equal_its_own_librarys(tmp_path, prefix):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*PROSE.splitlines(), *TEXTS[1:4] * 9]),
        model_writer=model,
        model_type="bpe",
        vocab_size=1200,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=prefix,
        num_threads=1,
        minloglevel=2,
    )
    source, ids = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), range(1200)
    ours = tokenizer_of(
        tmp_path,
        model="llama",
        tokens=[*map(source.id_to_piece, ids)],
        scores=[*map(source.get_score, ids)],
        token_type=[2, 3, 3, *(6 if source.is_byte(i) else 1 for i in ids[3:])],
        bos_token_id=1,
        add_space_prefix=prefix,
    )
    for text in (*TEXTS, *(f"a{' ' * count}b" for count in range(12))):
        assert ours.encode(text, add_special_tokens=True) == source.encode(text, add_bos=True)
        assert ours.decode(source.encode(text)) == text


@pytest.mark.parametrize(
    ("keys", "architecture", "ids"),
    [
        ({}, "llama", [3, 0, 1, 3]),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "llama", [3, 0, 3]),
        ({}, "phi3", [3, 0, 3]),
    ],
)
def test_a_space_after_a_special_token_is_as_in_the_source(tmp_path, keys, architecture, ids):
    metadata = {
        "general.architecture": architecture,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<|user|>", "▁", "a", "▁a"],
        "tokenizer.ggml.token_type": [3, 1, 1, 1],
    }
    tokenizer = GGUFModel(str(write_gguf(tmp_path / "m.gguf", metadata | keys))).tokenizer()
    assert tokenizer.encode("a<|user|> a", add_special_tokens=False) == ids


def test_the_file_alone_gives_the_template_the_end_tokens_and_the_sampling(tmp_path):
    metadata, tensors = llama(width=32)
    more = {"general.sampling.temp": 0.6, "tokenizer.chat_template.short": "{{ eos_token }}ab"}
    path = write_gguf(tmp_path / "m.gguf", metadata | more, tensors)
    chat, params = [{"role": "user", "content": "ab"}], SamplingParams(max_tokens=9)
    with LLM(path, device="reference") as llm:
        assert llm.engine.default_params.temperature == 0.6
        assert llm.chat(chat, params)[0].prompt == "<s>[user]ab</s>[assistant]"
        assert llm.chat(chat, params, chat_template="short")[0].prompt_token_ids == [257, 259]
        ended = llm.generate("a", SamplingParams(logit_bias={258: 100}))[0].outputs[0]
        assert (ended.token_ids, ended.finish_reason) == ([258], "stop")
        choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["abé"]))
        assert llm.generate("a", choice)[0].outputs[0].text == "abé"
