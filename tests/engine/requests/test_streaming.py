"""Streamed text, and stop strings, with the model made to say chosen tokens."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from hexinfer import SamplingParams
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from hexinfer.engine.requests.detokenizer import Detokenizer
from hexinfer.wiring import build_engine
from support.closed_tokenizer import ClosedTokenizer
from support.logits import Ventriloquist
from support.models import SMOLLM_135M

SAMPLES = [
    "naïve café, Ελληνικά",
    "日本語のテキスト",
    "हिन्दी עברית العربية",
    "👩‍👩‍👧‍👦🇳🇴 a\ufffdb",
    " two  spaces\n",
]


@pytest.fixture(scope="module")
def byte_level():
    return HuggingFaceModel(SMOLLM_135M).tokenizer()


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    """As Llama 2 and Mistral have it: it drops a leading space, and spells rare text in bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    folder = tmp_path_factory.mktemp("pieces")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text("{}")
    return HuggingFaceModel(str(folder)).tokenizer()


def streamed(tokenizer, prompt, ids, skip_special=False):
    hidden = tokenizer.special_ids if skip_special else ()
    detokenizer = Detokenizer(tokenizer, prompt, hidden=hidden)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@settings(max_examples=200)
@given(
    prompt=st.sampled_from(["a", "b 日本語", "🙂🙂"]),
    text=st.sampled_from(SAMPLES) | st.text() | st.text("ab 🙂é"),
)
def test_streamed_text_equals_whole_text_in_any_script(byte_level, byte_fallback, prompt, text):
    for tokenizer, sent in ((byte_level, text), (byte_fallback, text.replace("▁", ""))):
        before, ids = (tokenizer.encode(part, add_special_tokens=False) for part in (prompt, sent))
        whole = tokenizer.decode(before + ids).removeprefix(prompt)
        assert "".join(streamed(tokenizer, before, ids)) == whole
        assert "".join(streamed(ClosedTokenizer(tokenizer), before, ids)) == whole


@settings(max_examples=200)
@given(ids=st.lists(st.integers(90, 260) | st.integers(0, 49151), max_size=40))
def test_even_broken_characters_stream_as_they_decode(byte_level, ids):
    for tokenizer in (byte_level, ClosedTokenizer(byte_level)):
        assert "".join(streamed(tokenizer, [504], ids)) == byte_level.decode(ids)


@pytest.mark.parametrize("piece", ["ï¿½", "â", "¿"], ids=["whole", "first-byte", "later-byte"])
@pytest.mark.parametrize("closed", [False, True])
def test_replacement_characters_stream_in_linear_time(byte_level, monkeypatch, piece, closed):
    token = Tokenizer.from_str(byte_level.definition()).token_to_id(piece)
    decode, decoded = byte_level.decode, []
    monkeypatch.setattr(byte_level, "decode", lambda ids: decoded.append(len(ids)) or decode(ids))
    pieces = streamed(ClosedTokenizer(byte_level) if closed else byte_level, [504], [token] * 8000)
    assert "".join(pieces) == "\ufffd" * 8000
    assert max(map(len, pieces)) <= (16 if closed else 1)
    assert sum(decoded) < 20 * 8000


def test_a_skipped_special_token_does_not_swallow_the_next_space(byte_fallback):
    ids = byte_fallback.encode(" a<s> a", add_special_tokens=False)
    assert streamed(byte_fallback, ids[:1], ids, skip_special=True) == [" a", "", " a", ""]


@pytest.fixture
def say(model_copy):
    tokenizer = Tokenizer.from_file(str(model_copy / "tokenizer.json"))
    tokenizer.add_tokens(["DEF", "HI", "?\n", "\ufffd"])
    tokenizer.save(str(model_copy / "tokenizer.json"))
    speaker = Ventriloquist()
    engine = build_engine(model_copy, adapters=[speaker])

    def say(pieces, **settings):
        speaker.script = [tokenizer.token_to_id(piece) for piece in pieces]
        engine.add(engine.prepare("x", SamplingParams(max_tokens=len(pieces), **settings)))
        deltas = []
        while engine.unfinished:
            deltas += engine.step()
        return [delta.text for delta in deltas], deltas[-1].finish_reason

    return say


def test_no_part_of_a_stop_string_is_streamed(say):
    assert say(["DEF", "G", "HI", "J", "K"], stop="DEFGHIJ") == (["", "", "", ""], "stop")


def test_held_text_is_released_at_the_length_limit(say):
    assert say(["DEF", "G"], stop="DEFGHIJ") == (["", "DEFG"], "length")


def test_a_stop_string_inside_a_token_keeps_the_text_before_it(say):
    assert say(["?\n", "G"], stop="\n") == (["?"], "stop")
    assert say(["?\n", "G"], stop="\n", include_stop_str_in_output=True) == (["?\n"], "stop")


def test_held_text_is_released_at_the_end_token(say):
    assert say(["DEF", "</s>", "G"], stop="DEFG") == (["", "DEF"], "stop")


def test_a_stop_string_within_min_tokens_does_not_stop(say):
    assert say(["G", "J", "G", "J"], stop="G", min_tokens=1) == (["G", "J", ""], "stop")


def test_a_stop_string_of_replacement_characters_stops_at_once(say):
    assert say(["G", *"\ufffd" * 50], stop="\ufffd" * 3) == (["G", "", "", ""], "stop")


@pytest.mark.parametrize(
    ("stop", "text", "finish"),
    [
        ("<s>", "GJ", "stop"),
        ("J<s>K", "G", "stop"),
        ("JK", "G", "stop"),
        ("s>", "GJKG", "length"),
        ("J<s>G", "GJKG", "length"),
    ],
)
def test_a_stop_string_may_name_a_hidden_token_or_run_across_it(say, stop, text, finish):
    pieces, reason = say(["G", "J", "<s>", "K", "G"], stop=stop)
    assert ("".join(pieces), reason) == (text, finish)


def test_special_tokens_show_only_when_asked_for(say):
    assert say(["<s>", "G"])[0] == ["", "G"]
    assert say(["<s>", "G"], skip_special_tokens=False)[0] == ["<s>", "G"]
