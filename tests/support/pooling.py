"""Tiny embedding models and rerankers, saved by transformers, which is also their oracle."""

import json

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from support.prose import PROSE

TEXTS = [
    "The Keeper's lamp, at dusk.",
    "a",
    "  Café  naïve\t東京 [SEP] <pad> </s> ",
    " ".join(PROSE.split()[:24]),
    "",
]
LENGTH = 128
SMALL = {"device": "cpu", "threads": 1}
WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"
QWEN_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 400}
_SHAPES = {
    "bert": {"num_attention_heads": 2, "max_position_embeddings": LENGTH},
    "xlm-roberta": {
        "num_attention_heads": 2,
        "max_position_embeddings": LENGTH + 2,
        "type_vocab_size": 1,
    },
    "qwen3": {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 4 * LENGTH,
        "pad_token_id": 0,
    },
}


def _tokenizer(model_type):
    """As a file alone it splits text wrongly, so that a class's own pipeline must be applied."""
    words = sorted({word.strip(".,") for word in PROSE.lower().split()[:200]})
    letters = [*"abcdefghijklmnopqrstuvwxyzTK.,'é東"]
    if model_type == "bert":
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        pieces = dict.fromkeys([*special, *letters, *(f"##{each}" for each in letters), *words])
        vocabulary = {piece: token for token, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    elif model_type == "xlm-roberta":
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        pieces = [*special, "▁", *letters, *(f"▁{word}" for word in words)]
        tokenizer = Tokenizer(models.Unigram([(p, -at / 64) for at, p in enumerate(pieces)], 3))
    else:
        special, tokenizer = (
            ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
            Tokenizer(models.BPE()),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=390, initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator([PROSE, *["yes", "no"] * 500], trainer)
        tokenizer.post_processor = processors.TemplateProcessing(
            f"$A {special[0]}", special_tokens=[(special[0], 390)]
        )
    tokenizer.add_special_tokens(special)
    return tokenizer


class TinyPooler:
    """`auto` names transformers' class. Every parameter is random, and bfloat16 holds it."""

    def __init__(self, folder, model_type, auto="AutoModel", **settings):
        import transformers

        shape = _SHAPE | _SHAPES[model_type] | {"num_labels": 1} | settings
        config = transformers.AutoConfig.for_model(model_type, **shape)
        torch.manual_seed(0)
        self.folder, self.model = folder, getattr(transformers, auto).from_config(config).eval()
        self.model.requires_grad_(False)
        for name, tensor in self.model.named_parameters():
            tensor.copy_(tensor.normal_(int("norm.weight" in name.lower()), 0.3).bfloat16())
        self.model.save_pretrained(folder)
        _tokenizer(model_type).save(str(folder / "tokenizer.json"))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def with_modules(self, *kinds, **files):
        """The sentence-transformers files. A module's settings go by its class's name."""
        modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
        for index, kind in enumerate(kinds, 1):
            modules.append(
                {"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"}
            )
            if kind in files:
                (self.folder / f"{index}_{kind}").mkdir(exist_ok=True)
                files[f"{index}_{kind}/config"] = files.pop(kind)
        for stem, values in (files | {"modules": modules}).items():
            (self.folder / f"{stem}.json").write_text(json.dumps(values))
        return self

    def inputs(self, *texts, **options):
        return self.tokenizer(*([text] for text in texts), return_tensors="pt", **options)

    def run(self, *texts, **options):
        return self.model(**self.inputs(*texts, **options))

    def hidden(self, text):
        return self.model.base_model(**self.inputs(text)).last_hidden_state[0]

    def chance_of_yes(self, text):
        logits = self.run(text, add_special_tokens=False).logits[0, -1]
        return logits[self.tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()


def qwen_pair(instruction, query, document):
    """The prompt of Qwen3-Reranker's model card, cut where vLLM's scripts cut it."""
    return (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        f"<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n",
        f"<Document>: {document}{QWEN_CLOSING}",
    )


def embeddings(llm, prompts, **options):
    return torch.tensor([each.outputs.embedding for each in llm.embed(prompts, **options)])


def scores(llm, queries, documents, **options):
    return torch.tensor([each.outputs.score for each in llm.score(queries, documents, **options)])


def unit(rows):
    return torch.nn.functional.normalize(torch.stack(list(rows)), dim=-1)


def assert_near(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, torch.as_tensor(expected), atol=tolerance, rtol=0)
