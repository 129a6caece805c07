"""Each pooling family computes what transformers does, on random weights."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, HexinferError, PoolingParams
from support.models import edit_json
from support.pooling import (
    QWEN_CLOSING,
    SMALL,
    TEXTS,
    WEB_SEARCH,
    assert_near,
    embeddings,
    qwen_pair,
    scores,
    unit,
)

QUERY = "Who keeps the lamp?"
CLASSIFIER = "AutoModelForSequenceClassification"
QWEN_OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


@pytest.mark.parametrize(
    ("model_type", "device", "pooling", "pool"),
    [
        ("bert", "cpu", {"pooling_mode_mean_tokens": True}, lambda rows: rows.mean(0)),
        ("xlm-roberta", "reference", {"pooling_mode": "cls"}, lambda rows: rows[0]),
        ("qwen3", "cpu", {"pooling_mode_lasttoken": True}, lambda rows: rows[-1]),
    ],
)
def test_embeddings_equal_transformers(make, caplog, model_type, device, pooling, pool):
    tiny = make(model_type).with_modules("Pooling", "Normalize", Pooling=pooling)
    if model_type == "qwen3":  # as Qwen3-Embedding says, though its tensors are the bare model's
        edit_json(tiny.folder / "config.json", architectures=["Qwen3ForCausalLM"])
    with LLM(tiny.folder, device=device, threads=1) as llm:
        ids = [each.prompt_token_ids for each in llm.embed(TEXTS)]
        assert ids == tiny.tokenizer(TEXTS)["input_ids"]
        assert_near(embeddings(llm, TEXTS), unit(pool(tiny.hidden(text)) for text in TEXTS))
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
def test_a_cross_encoders_scores_equal_transformers_even_when_cut(make, caplog, model_type):
    tiny, texts = make(model_type, CLASSIFIER), TEXTS[:-1]
    with LLM(tiny.folder, **SMALL) as llm:
        logits = torch.cat([tiny.run(QUERY, text).logits[0] for text in texts])
        assert_near(scores(llm, QUERY, texts), logits.sigmoid())
        raw = PoolingParams(use_activation=False)
        assert_near(scores(llm, [QUERY] * 4, texts, pooling_params=raw), logits)
        for length in (11, 12, 30):
            pairs = [*texts, texts[3]], [*reversed(texts), texts[3]]
            found = llm.score(*pairs, truncate_prompt_tokens=length)
            expected = tiny.tokenizer(*pairs, truncation=True, max_length=length)["input_ids"]
            assert [each.prompt_token_ids for each in found] == expected
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("tied", [False, True])
def test_qwen3_reranker_gives_the_chance_of_yes_over_no(make, tied):
    tiny = make("qwen3", "AutoModelForCausalLM", tie_word_embeddings=tied)

    def expected(instruction):
        return [tiny.chance_of_yes("".join(qwen_pair(instruction, QUERY, text))) for text in TEXTS]

    options = {"convert": "classify"} if tied else {"hf_overrides": QWEN_OVERRIDES, "task": "score"}
    with LLM(tiny.folder, **SMALL, **options) as llm:
        assert_near(scores(llm, QUERY, TEXTS), expected(WEB_SEARCH))
        own = PoolingParams(instruction="Find it")
        assert_near(scores(llm, QUERY, TEXTS, pooling_params=own), expected("Find it"))
        formatted = zip(*(qwen_pair("Find it", QUERY, text) for text in TEXTS), strict=True)
        assert_near(scores(llm, *formatted), expected("Find it"))
        (cut,) = llm.score(QUERY, "word " * 9000, truncate_prompt_tokens=-1)
        assert len(cut.prompt_token_ids) == llm.plan.max_model_len
        assert tiny.tokenizer.decode(cut.prompt_token_ids).endswith(QWEN_CLOSING)


def test_a_logit_score_module_and_a_chat_template_make_a_reranker(make):
    tiny = make("qwen3", "AutoModelForCausalLM").with_modules(
        "LogitScore",
        LogitScore={"true_token_id": 7, "false_token_id": None},
        sentence_bert_config={"modality_config": {"message": {}}},
        config_sentence_transformers={"activation_fn": "torch.nn.modules.linear.Identity"},
    )
    template = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"
    (tiny.folder / "chat_template.jinja").write_text(template)
    expected = tiny.run("query=a;document=b;", add_special_tokens=False).logits[0, -1, 7:8]
    with LLM(tiny.folder, **SMALL) as llm:
        assert_near(scores(llm, "a", "b"), expected)


def test_qwen3_with_a_classifier_scores_by_it(make):
    tiny = make("qwen3", CLASSIFIER)
    text, _ = qwen_pair("Find it", QUERY, "")
    expected = tiny.run(text + "b", add_special_tokens=False).logits[0].sigmoid()
    with LLM(tiny.folder, **SMALL) as llm:
        assert_near(scores(llm, text, "b"), expected)


def test_the_sentence_transformers_files_set_prompts_case_and_length(make):
    tiny = make("xlm-roberta").with_modules(
        "Pooling",
        Pooling={"pooling_mode_mean_tokens": True, "include_prompt": False},
        sentence_bert_config={"max_seq_length": 40, "do_lower_case": True},
        config_sentence_transformers={
            "prompts": {"query": "the ", "passage": "a "},
            "default_prompt_name": "passage",
        },
    )

    def expected(prompt, text):
        return tiny.hidden(prompt + text)[len(tiny.tokenizer.encode(prompt)) - 1 :].mean(0)

    with LLM(tiny.folder, **SMALL) as llm:
        assert llm.plan.max_model_len == 40
        assert_near(embeddings(llm, "The Keeper")[0], expected("a ", "the keeper"))
        found = embeddings(llm, "Keeper", pooling_params=PoolingParams(prompt_name="query"))
        assert_near(found[0], expected("the ", "keeper"))


def test_a_masked_language_model_with_tensorflows_names_embeds(make, caplog):
    tiny = make("bert", "AutoModelForMaskedLM")
    path = tiny.folder / "model.safetensors"
    older = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(older, path)
    with LLM(
        tiny.folder, pooler_config={"pooling_type": "CLS", "normalize": False}, **SMALL
    ) as llm:
        assert_near(embeddings(llm, TEXTS[0]), tiny.hidden(TEXTS[0])[:1])
    assert "does not use" not in caplog.text


@pytest.mark.parametrize(
    "settings",
    [{"do_lower_case": False}, {"strip_accents": False, "tokenize_chinese_chars": False}],
)
def test_berts_tokenizer_settings_change_the_ids_as_in_transformers(make, settings):
    tiny = make("bert")
    (tiny.folder / "tokenizer_config.json").write_text(json.dumps(settings))
    expected = type(tiny.tokenizer).from_pretrained(tiny.folder)(TEXTS)["input_ids"]
    with LLM(tiny.folder, **SMALL) as llm:
        assert [each.prompt_token_ids for each in llm.embed(TEXTS)] == expected
    assert expected != tiny.tokenizer(TEXTS)["input_ids"]


def test_what_cannot_be_computed_is_refused_by_name_before_loading(make, tiny_model):
    tiny = make("bert")
    (tiny.folder / "model.safetensors").unlink()
    classifier = {"architectures": ["BertForSequenceClassification"]}
    for options, named in (
        ({"hf_overrides": {"position_embedding_type": "relative_key"}}, "position_embedding_type"),
        ({"hf_overrides": {"is_decoder": True}}, "is_decoder"),
        ({"hf_overrides": {"architectures": ["BertForQuestionAnswering"]}}, "--convert embed"),
        ({"hf_overrides": classifier | {"id2label": {"0": "a", "1": "b"}}}, "2 labels"),
        ({"convert": "classify"}, "no classifier"),
        ({"runner": "generate"}, "only embed or score"),
        ({"pooler_config": {"pooling": "cls"}}, "pooling_type"),
        ({"max_model_len": 4096}, "--max-model-len 128"),
        ({"speculative_config": "ngram"}, "--speculative-config is only for"),
        ({"tensor_parallel_size": 2}, "--tensor-parallel-size is only for"),
    ):
        with pytest.raises(HexinferError, match=named):
            LLM(tiny.folder, **SMALL, **options)
    for kinds, files, named in (
        (["Pooling", "Dense"], {}, "Transformer, Pooling, Dense"),
        (["Pooling"], {}, "1_Pooling/config.json, which is missing"),
        (["Pooling"], {"Pooling": {"pooling_mode_max_tokens": True}}, "max_tokens"),
    ):
        with pytest.raises(HexinferError, match=named):
            LLM(tiny.with_modules(*kinds, **files).folder, **SMALL)
    with pytest.raises(HexinferError, match=r"llama can only generate.*bert"):
        LLM(tiny_model, task="embed")
