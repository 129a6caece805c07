"""`bad_words` are about text, however tokens spell it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from hexinfer import LLM, SamplingParams
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from hexinfer.engine.requests.bad_words import BadWords
from hexinfer.engine.requests.vocabulary import Vocabulary
from support.closed_tokenizer import ClosedTokenizer
from support.logits import Ventriloquist
from support.models import SMOLLM_135M, save_byte_tokenizer

GREEDY = SamplingParams(temperature=0, max_tokens=6)


def test_a_model_cannot_spell_its_way_around_a_bad_word():
    prompt = "The founder of modern nursing was Florence"
    with LLM(SMOLLM_135M, device="cpu", threads=1, kv_cache_memory_bytes="16MiB") as llm:
        results = llm.generate([prompt] * 2, [GREEDY, GREEDY.replace(bad_words=["Nightingale"])])
    assert ["Nightingale" in result.outputs[0].text for result in results] == [True, False]


@pytest.fixture(scope="module", params=["open", "closed"])
def vocabulary(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    save_byte_tokenizer(folder)
    (folder / "config.json").write_text("{}")
    file = Tokenizer.from_file(str(folder / "tokenizer.json"))
    file.add_tokens(["ab", "bab", "b a", "a€"])
    file.save(str(folder / "tokenizer.json"))
    tokenizer = HuggingFaceModel(str(folder)).tokenizer()
    return Vocabulary(tokenizer if request.param == "open" else ClosedTokenizer(tokenizer), 320)


@settings(max_examples=60)
@given(words=st.sets(st.text("ab €", min_size=2, max_size=4), min_size=1), data=st.data())
def test_a_token_is_banned_exactly_if_it_completes_a_word(vocabulary, words, data):
    tokenizer, said = vocabulary.tokenizer, []
    letters = [tokenizer.encode(letter, add_special_tokens=False) for letter in "ab €"]
    units = [*letters, [256], [258], [259], [260], [261]]
    bans = BadWords(words, vocabulary, {256})
    for unit in data.draw(st.lists(st.sampled_from(units), min_size=6, max_size=12)):
        for token in unit:
            text = tokenizer.decode([each for each in (*said, token) if each != 256])
            banned = (bans.always | bans.completing()) >> token & 1
            assert banned == any(word in text for word in words)
            if banned:
                return
            said.append(token)
            bans.advance(token)


@pytest.mark.parametrize(
    ("word", "kept"), [("<s>", 1), ("a<s>", 1), ("<s>b", 2), ("ab", 2), ("s", 4), ("b<", 4)]
)
def test_a_hidden_token_counts_only_in_a_word_that_names_it(tiny_model, word, kept):
    speaker = Ventriloquist()
    with LLM(tiny_model, adapters=[speaker], threads=1) as llm:
        script = llm.engine.tokenizer.encode("a<s>b</s>", add_special_tokens=False)
        speaker.script = script.copy()
        said = llm.generate("x", GREEDY.replace(bad_words=[word]))[0].outputs[0].token_ids
    assert said[:kept] == script[:kept] and (said == script or said[kept] != script[kept])
    assert (said == script) == (kept == len(script))
