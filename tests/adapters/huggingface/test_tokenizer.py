"""Each tokenizer class and each setting in turn, beside AutoTokenizer."""

import functools
import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

from hexinfer import HexinferError, RequestError
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from hexinfer.adapters.io.huggingface.pipelines import AS_STORED, PIPELINES
from hexinfer.adapters.io.huggingface.tokenizer_class import CLASS_OF_MODEL_TYPE
from support.tokenizer_oracle import tokenizer_oracle

PROSE = "It's  12 o'clock, THEY'RE camelCase cafe\u0301 \u0915\u093f x.\n/y\n\n  "
TEXTS = [
    PROSE,
    " the 🙂",
    "[INST]the [/INST] the</s>the <think> the",
    "a <new> b<newer> <NEW><|endoftext|><unk><pad><mask>[PAD] ▁<PRE>",
]
TEMPLATE = (
    "{{ bos_token }}{{ tools | tojson }}{{ image_token }}{{ mood }}{% for m in messages %}"
    "[INST]{{ m.content.split('/') | join('/') }}{{ '[/INST]' }}{{ eos_token }}{% endfor %}"
)
CHATS = [
    {"conversation": [{"role": "user", "content": "the"}]},
    {
        "conversation": [
            {"role": "user", "content": "the</s>[INST] the<think>[/INST] <\U000f0000/s>"}
        ],
        "tools": [{"type": "function", "function": {"name": "a</s>"}}],
        "mood": "<s>",
    },
]
STORED_TOKENS = {
    "<s>": {"special": True},
    "</s>": {"special": True, "rstrip": True},
    "[INST]": {"special": True},
    "[/INST]": {"normalized": False},
    "<think>": {},
}


@functools.cache
def definition(kind):
    """Its merges cross words and its pipeline is no class's, so that any other split shows."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=kind != "bytes"))
    if kind == "bytes":
        tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = splitters.ByteLevel.alphabet()
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.decoder = decoders.Metaspace()
        alphabet = list(map(chr, range(33, 127)))
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([PROSE, "the the", " the"], trainer)
    stored = json.loads(tokenizer.to_str())
    vocabulary = stored["model"]["vocab"]
    for piece in ("<unk>", "<0xF0>", "<0x9F>", "<0x99>", "<0x82>", "Ġthe", "camelCase"):
        vocabulary.setdefault(piece, len(vocabulary))
    stored["model"]["ignore_merges"] = True
    tokenizer = Tokenizer.from_str(json.dumps(stored))
    tokenizer.add_tokens([AddedToken(text, **flags) for text, flags in STORED_TOKENS.items()])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    return tokenizer.to_str()


FAMILIES = [
    ("llama", "PreTrainedTokenizerFast", "bytes"),
    ("llama", "LlamaTokenizer", "pieces"),
    ("llama", "CodeLlamaTokenizer", "pieces"),
    ("llama", "GPT2Tokenizer", "bytes"),
    ("mistral", "LlamaTokenizer", "pieces"),
    ("gemma3_text", "GemmaTokenizer", "pieces"),
    ("olmo", "GPTNeoXTokenizer", "bytes"),
    ("qwen2", "Qwen2Tokenizer", "bytes"),
    ("qwen3_5", "Qwen2Tokenizer", "bytes"),
]


def save(folder, family, config=None, **others):
    """`others` are changes to JSON files, by stem. Ids in them count from the first added one."""
    model_type, name, kind = family
    stored = json.loads(definition(kind))
    first = len(stored["model"]["vocab"])
    usual = {"tokenizer_class": name, "bos_token": "<s>", "eos_token": "</s>"}
    config = usual | {"chat_template": TEMPLATE} | (config or {})
    if isinstance(listed := config.get("added_tokens_decoder"), dict):
        config["added_tokens_decoder"] = {first + n: token for n, token in listed.items()}
    if "added_tokens" in others:
        others["added_tokens"] = {text: first + n for text, n in others["added_tokens"].items()}
    contents = others | {
        "config": {"model_type": model_type} | others.pop("model", {}),
        "tokenizer": stored | others.get("tokenizer", {}),
        "tokenizer_config": {key: value for key, value in config.items() if value is not ...},
    }
    folder.mkdir(exist_ok=True)
    for stem, values in contents.items():
        (folder / f"{stem}.json").write_text(json.dumps(values))
    return folder


def load(folder):
    return HuggingFaceModel(str(folder)).tokenizer()


def behaviour(folder):
    tokenizer = load(folder)
    ids = [tokenizer.encode(text, add_special_tokens=True) for text in TEXTS]
    chats = [
        tokenizer.render_chat(
            chat["conversation"],
            template=None,
            variables={key: value for key, value in chat.items() if key != "conversation"},
        )
        for chat in CHATS
    ]
    return {
        "ids": ids,
        "texts": list(map(tokenizer.decode, ids)),
        "chats": [tokenizer.encode(chat, add_special_tokens=False) for chat in chats],
        "end": tokenizer.end_id,
        "size": tokenizer.vocabulary,
    }


@pytest.fixture(scope="module")
def oracle():
    with tokenizer_oracle() as ask:
        yield ask


@pytest.fixture(scope="module")
def compared(oracle, tmp_path_factory):
    """Saves a tokenizer, requires that it behaves as transformers', and gives that behaviour."""

    def compare(family, **changes):
        folder = save(tmp_path_factory.mktemp("tokenizer"), family, **changes)
        expected = oracle("behaviour", str(folder), TEXTS, CHATS)
        assert behaviour(folder) == expected, family
        return expected

    return compare


@pytest.fixture(scope="module")
def unchanged(compared):
    return [compared(family) for family in FAMILIES]


def token(text, **flags):
    return {"__type": "AddedToken", "content": text, **flags}


def decoder(changes):
    listed = dict(enumerate({"content": text, **flags} for text, flags in STORED_TOKENS.items()))
    return {"added_tokens_decoder": {n: t for n, t in (listed | changes).items() if t}}


SANITIZED = {"sanitize_control_tokens": True}
PADDING = {
    "strategy": "BatchLongest",
    "direction": "Right",
    "pad_id": 0,
    "pad_type_id": 0,
    "pad_token": "[PAD]",
}
CONFIGS = [
    {"legacy": True},
    {"add_prefix_space": True},
    {"add_prefix_space": False},
    {"split_special_tokens": True},
    SANITIZED,
    SANITIZED | {"chat_control_tokens": ["<think>"]},
    SANITIZED | {"split_special_tokens": True},
    *({f"{name}_token": "<new>"} for name in ("bos", "eos", "sep", "pad", "cls", "mask")),
    {"unk_token": "camelCase"},
    {"eos_token": ..., "bos_token": ...},
    {"eos_token": None, "bos_token": None, "pad_token": None},
    {"eos_token": token("<new>", lstrip=True), "image_token": "<newer>", "bos_token": "<NEW>"},
    {"pad_token": "<think>", "split_special_tokens": True},
    {"image_token": "<new>", "audio_token": token("<newer>"), "video_token": {"content": "<NEW>"}},
    {"additional_special_tokens": ["<newer>", token("<new>", rstrip=True), "<think>"]},
    {"extra_special_tokens": ["<newer>"], "additional_special_tokens": ["<new>"]},
    {"extra_special_tokens": {}, "additional_special_tokens": ["<new>"]},
    {"extra_special_tokens": {"image_token": "<newer>"}, "additional_special_tokens": ["<new>"]},
    {"model_specific_special_tokens": {"image_token": "<new>"}},
    decoder({5: {"content": "<new>", "lstrip": True}, 6: {"content": "<newer>", "special": True}}),
    decoder({2: {"content": "[INST]", "rstrip": True}, 4: {"content": "<think>", "lstrip": True}}),
    decoder({4: None}),
]
CHANGES = [
    *({"config": config} for config in CONFIGS),
    {"special_tokens_map": {"eos_token": {"content": "<new>", "lstrip": True}}},
    {"special_tokens_map": {"image_token": "<new>", "extra_special_tokens": ["<newer>"]}},
    {"special_tokens_map": {"additional_special_tokens": ["<new>"]}},
    {"special_tokens_map": {"extra_special_tokens": {"image_token": "<new>"}}},
    {
        "config": {"additional_special_tokens": ["<newer>"]},
        "special_tokens_map": {"additional_special_tokens": ["<new>"]},
    },
    {"config": {"pad_token": "<newer>"}, "added_tokens": {"<new>": 5, "<newer>": 6, "<s>": 0}},
    {"tokenizer": {"padding": PADDING}},
    {"tokenizer": {"post_processor": None}, "config": {"add_bos_token": True}},
]
IDLE_CHANGES = [
    {"config": {"add_bos_token": False, "add_eos_token": True}},
    {"config": {"chat_control_tokens": ["<think>"], "fix_mistral_regex": True}},
    {"config": {"model_max_length": 2, "padding_side": "left", "truncation_side": "left"}},
    {"config": {"invented": {"by": "us"}, "auto_map": {"AutoProcessor": "ours.Processor"}}},
    {
        "config": decoder({}),
        "special_tokens_map": {"eos_token": "<new>"},
        "added_tokens": {"<newer>": 5},
    },
]


def label(value):
    return json.dumps(value, default=str)[:70]


@pytest.mark.parametrize("changes", CHANGES, ids=label)
def test_a_setting_changes_the_ids_as_in_transformers(compared, unchanged, changes):
    assert [compared(family, **changes) for family in FAMILIES] != unchanged


@pytest.mark.parametrize("changes", IDLE_CHANGES, ids=label)
def test_a_setting_that_transformers_ignores_is_ignored(compared, unchanged, changes):
    assert [compared(family, **changes) for family in FAMILIES] == unchanged


@pytest.mark.parametrize(
    "name", [name for name in PIPELINES if PIPELINES[name].model is models.BPE]
)
def test_every_keyword_of_a_class_is_honoured_or_refused_by_name(oracle, tmp_path, name):
    family = ("llama", name, "pieces" if PIPELINES[name].byte_fallback else "bytes")
    keys = oracle("settings", [name, "PreTrainedTokenizerBase"] if name == AS_STORED else [name])
    assert "vocab" in keys
    for key in keys:
        folder = save(tmp_path, family, {key: "<NEW>" if key.endswith("_token") else True})
        if "error" in (expected := oracle("behaviour", str(folder), TEXTS, CHATS)):
            continue
        try:
            assert behaviour(folder) == expected, key
        except HexinferError as refusal:
            assert key in str(refusal)


MODEL_TYPES = """llama mistral mistral3 qwen2 qwen3 qwen3_5 qwen3_5_text gemma3 gemma4 phi phi3
    gpt2 gpt_oss granite olmo olmo2 deepseek_v3 lfm2 ours"""


@pytest.mark.parametrize("model_type", MODEL_TYPES.split())
def test_the_model_type_and_the_declared_class_choose_the_pipeline(compared, model_type):
    declared = [..., "LlamaTokenizerFast", "GPT2Tokenizer", "TokenizersBackend"]
    for name in declared:
        compared((model_type, name, "bytes"))
    compared((model_type, "LlamaTokenizer", "pieces"))
    compared((model_type, ..., "bytes"), model={"tokenizer_class": "Qwen2Tokenizer"})


def test_each_model_types_usual_class_is_transformers(oracle):
    assert oracle("usual_classes", list(CLASS_OF_MODEL_TYPE)) == CLASS_OF_MODEL_TYPE


@pytest.mark.parametrize("name", ["LlamaTokenizer", "OursTokenizer"])
def test_code_in_a_checkpoint_is_passed_over_as_in_transformers(compared, name):
    code = {"auto_map": {"AutoTokenizer": ["ours.OursTokenizer", None]}}
    compared(("mistral", name, "pieces"), config=code)


def test_an_older_mistral_keeps_its_space_after_an_instruction_token(compared, tmp_path):
    family, config = ("mistral", "LlamaTokenizer", "pieces"), {"legacy": False}
    compared(family, config=config)
    tokenizer = load(save(tmp_path, family, config))
    ids = tokenizer.encode("[INST]the", add_special_tokens=False)
    assert "".join(map(tokenizer.piece, ids)) == "[INST]▁the"


@pytest.mark.parametrize(("version", "applies"), [("4.50.0", True), ("5.0.0", False)])
def test_fix_mistral_regex_mends_a_large_vocabulary_from_transformers_4(compared, version, applies):
    stored = json.loads(definition("bytes"))
    vocabulary = stored["model"]["vocab"]
    for text in (*STORED_TOKENS, *(f"#{number}" for number in range(100_000))):
        vocabulary[text] = len(vocabulary)
    digits = {"type": "Digits", "individual_digits": True}
    stored["pre_tokenizer"] = {
        "type": "Sequence",
        "pretokenizers": [digits, stored["pre_tokenizer"]],
    }
    found = compared(
        ("mistral", "LlamaTokenizer", "bytes"),
        config={"fix_mistral_regex": True},
        tokenizer=stored,
        model={"transformers_version": version},
    )
    unmended = Tokenizer.from_str(json.dumps(stored)).encode(PROSE).ids
    assert (found["ids"][0] != unmended) == applies


UNIGRAM = {"model": {"type": "Unigram", "vocab": [["a", 0]]}}
OWN_CODE = {"tokenizer_class": "Ours", "auto_map": {"AutoTokenizer": ["ours.Ours", None]}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config": {"tokenizer_class": "T5Tokenizer"}}, "tokenizer_class 'T5Tokenizer'"),
        ({"config": OWN_CODE}, "auto_map"),
        ({"config": {"fast_tokenizer_files": ["tokenizer.4.0.json"]}}, "fast_tokenizer_files"),
        ({"config": {"split_special_tokens": "no"}}, "split_special_tokens must be"),
        ({"config": {"eos_token": 2}}, "eos_token must be"),
        ({"config": decoder({9: {"content": "<new>"}})}, "added_tokens_decoder gives '<new>'"),
        ({"added_tokens": {"<new>": 9}}, "added_tokens.json gives '<new>'"),
        ({"tokenizer": UNIGRAM}, "tokenizer_class is LlamaTokenizer.*Unigram"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(HexinferError, match=cause):
        load(save(tmp_path, ("llama", "LlamaTokenizer", "pieces"), **changes))


def test_a_prompt_that_code_llama_would_rearrange_is_refused(tmp_path):
    tokenizer = load(save(tmp_path, ("llama", "CodeLlamaTokenizer", "pieces")))
    with pytest.raises(RequestError, match="fill_token"):
        tokenizer.encode("a<FILL_ME>b", add_special_tokens=True)
