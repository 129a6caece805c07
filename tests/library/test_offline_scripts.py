"""The scripts of examples/offline, on real models, in this process so that torch loads once."""

import re
import runpy
import sys

import pytest

from support.docs import ROOT
from support.lora import save_adapter

SCRIPTS = ROOT / "examples/offline"
PRINTS = {
    "async_streaming": r"(?=.*1, 2, 3, 4, 5,)(?=.*A, B, C, D, E,)",
    "basic": r"'The capital of Italy is' -> [^\n]*Rome.*\n'Water.*\n'A good",
    "chat": r"Paris.*Tokyo",
    "context_extension": r"Berlin",
    "embed": r"sofa\. 384 numbers.*March\. 384 numbers",
    "engine_steps": r"(?=.*0 \[' Thursday, Friday,'\])(?=.*1 \[[^\n]+, [^\n]+\])",
    "lora": r"base: ([^\n]+)\ntuned: (?!\1\n)",
    "prefix_caching": r"cold: 0 tokens.*warm: [1-9]\d+ tokens.*reset: 0 tokens",
    "score": r"Vienna\.\n.*Bread",
    "speculative_decoding": r"^ leaves the north pier at nine\.$",
    "structured_outputs": r'^(blue|green)\n19\d\d\n{ ?"kind": ?"(cat|dog)".*}\n\d \+ \d$',
    "token_prompts": r"^(The capital of Spain is Madrid\. -\d\.\d+\n)\1$",
}


def test_every_script_is_checked():
    assert {path.stem for path in SCRIPTS.glob("*.py")} == PRINTS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", PRINTS)
def test_a_script_written_as_for_vllm_runs(name, tiny_model, tmp_path, monkeypatch, capsys):
    flags = []
    if name == "lora":
        flags = [save_adapter(tmp_path / "adapter", tiny_model).lora_path, "--model", tiny_model]
    monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
    runpy.run_path(SCRIPTS / f"{name}.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(PRINTS[name], printed, re.DOTALL), printed
