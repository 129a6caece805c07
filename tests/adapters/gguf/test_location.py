"""Which files a name means, on disk and through the real client from a hub on loopback."""

import shutil

import pytest

from hexinfer import LLM, EngineOptions, HexinferError
from hexinfer.adapters.io.gguf.location import choose
from hexinfer.wiring import plan_model
from hexinfer.wiring.sources import open_source
from support.gguf_files import FIXTURES, llama, write_gguf
from support.hub import COMMITS, go_offline, serve_hub
from support.models import save_byte_tokenizer

LISTED = [
    *(f"m-{kind}.gguf" for kind in ("Q4_K", "Q4_K_M", "BF16", "Q4_0_4_4", "UD-Q2_K_XL")),
    *("m.f16.gguf", "mmproj-m-f16.gguf", "m-q4_0-qat.gguf", "a-Q6_K.gguf", "b-Q6_K.gguf"),
    *("m-q5_0.gguf", "m-q5_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
]
PARTS = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.mark.parametrize(
    ("wanted", "files"),
    {
        "Q4_K": ["m-Q4_K.gguf"],
        "q4_k_m": ["m-Q4_K_M.gguf"],
        "F16": ["m.f16.gguf"],
        "Q2_K_XL": ["m-UD-Q2_K_XL.gguf"],
        "Q4_0": ["m-q4_0-qat.gguf"],
        "Q5_0": ["m-q5_0.gguf"],
        "Q8_0": PARTS,
        "b-Q6_K.gguf": ["b-Q6_K.gguf"],
    }.items(),
)
def test_a_type_picks_its_own_file_or_parts(wanted, files):
    assert choose(LISTED, wanted, "us/tiny") == files


@pytest.mark.parametrize(
    ("wanted", "cause"), [("Q6_K", "several.*a-Q6_K.gguf, b-Q6_K"), ("Q2_K", "no Q2_K.*m-BF16")]
)
def test_no_type_is_guessed(wanted, cause):
    with pytest.raises(HexinferError, match=cause):
        choose(LISTED, wanted, "us/tiny")


@pytest.fixture
def published(tmp_path):
    folder = tmp_path / "published"
    (folder / "Q8_0").mkdir(parents=True)
    write_gguf(folder / "Q8_0/m-Q8_0.gguf", *llama(width=32), split_max_tensors=8)
    shutil.copy(FIXTURES / "llama.gguf", folder / "m-BF16-v2.gguf")
    return folder


@pytest.fixture
def hub(published, monkeypatch):
    with serve_hub({COMMITS["main"]: published}, monkeypatch) as server:
        yield server


def downloads(hub):
    return [file for method, file in hub.requests if method == "GET" and file]


@pytest.mark.parametrize(("kind", "files"), [("Q8_0", PARTS), ("bf16", ["m-BF16-v2.gguf"])])
def test_a_plan_fetches_no_file_and_a_load_only_its_own_and_once(hub, tmp_path, kind, files):
    options = EngineOptions(device="reference", download_dir=tmp_path / "cache")
    plan = plan_model(f"us/tiny:{kind}", options)
    assert downloads(hub) == []
    names = open_source(f"us/tiny:{kind}", options).checkpoint().names
    assert downloads(hub) == files
    go_offline(hub)
    assert open_source(f"us/tiny:{kind}", options).checkpoint().names == names
    assert plan_model(f"us/tiny:{kind}", options).model == plan.model


@pytest.mark.parametrize("host", ["hf.co", "https://huggingface.co"])
def test_a_hub_name_may_begin_with_the_hubs_host(hub, tmp_path, host):
    options = EngineOptions(device="reference", download_dir=tmp_path / "cache")
    assert plan_model(f"{host}/us/tiny:Q8_0", options).quantization.name == "gguf"


def test_a_hub_name_that_will_not_do_is_refused_with_the_cure(hub, published, tmp_path):
    (published / PARTS[1]).unlink()
    causes = {
        "us/tiny": "GGUF files.*us/tiny:Q4_K_M",
        "us/tiny:Q8_0": "lacks Q8_0/m-Q8_0-00002",
        "us/other:Q8_0": "no such model",
        "us/tiny/m.gguf": "no file.*owner/model:name.gguf",
    }
    for name, cause in causes.items():
        with pytest.raises(HexinferError, match=cause):
            plan_model(name, EngineOptions(download_dir=tmp_path / "cache"))


def test_a_folder_takes_a_type_and_a_file_needs_no_suffix(published):
    blob = shutil.copy(FIXTURES / "qwen3.gguf", published / "sha256:0a")
    assert plan_model(blob).model.architecture == "Qwen3ForCausalLM"
    assert (
        plan_model(f"{published}:q8_0", EngineOptions(device="reference")).model.vocab_size == 260
    )


def test_a_missing_or_renamed_part_is_named(published):
    renamed = (published / PARTS[1]).rename(published / "m.gguf")
    with pytest.raises(HexinferError, match=r"Cannot read .*00002-of-00002"):
        plan_model(published / PARTS[0])
    with pytest.raises(HexinferError, match="is part 2 of 2"):
        plan_model(renamed)


def test_another_tokenizer_comes_from_a_folder_or_the_hub(hub, published, tmp_path):
    metadata, tensors = llama(width=32)
    path = write_gguf(tmp_path / "m.gguf", metadata | {"tokenizer.ggml.pre": "new"}, tensors)
    options = {"device": "reference", "download_dir": tmp_path / "cache", "load_format": "dummy"}
    with pytest.raises(HexinferError, match=r"'new', a pre-tokenizer.*--tokenizer"):
        LLM(path, **options)
    save_byte_tokenizer(published)
    for name in (published, "us/tiny"):
        with LLM(path, tokenizer=name, **options) as llm:
            assert llm.generate("ab")[0].prompt_token_ids == [256, 64, 65]


def test_a_tokenizer_of_another_size_is_refused_or_noted(tmp_path, caplog):
    metadata, tensors = llama(width=32)
    path = write_gguf(tmp_path / "m.gguf", metadata, tensors)
    plain = metadata | {"tokenizer.ggml.token_type": None, "tokenizer.ggml.merges": None}
    plain |= {"tokenizer.ggml.bos_token_id": None, "tokenizer.ggml.eos_token_id": None}
    few, many = (
        write_gguf(tmp_path / f"{n}.gguf", plain | {"tokenizer.ggml.tokens": [*map(str, range(n))]})
        for n in (200, 300)
    )
    with pytest.raises(HexinferError, match="has 300 tokens, and the model 260"):
        LLM(path, device="reference", tokenizer=many)
    LLM(path, device="reference", tokenizer=few).close()
    assert "has 200 tokens, and the model 260" in caplog.text
