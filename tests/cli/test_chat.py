"""The terminal chat: its keys through a pseudo-terminal, and its commands through a pipe."""

import json
import sys

import pytest
from typer.testing import CliRunner

from hexinfer import LLM, SamplingParams
from hexinfer.cli import app
from hexinfer.engine import Engine
from support.actor import save_tagged_model
from support.terminal import ALT_ENTER, CTRL_C, CTRL_D, ENTER, LEFT, TAB, UP, on_terminal, pasted

SMALL = ["--kv-cache-memory-bytes", "64MiB", "--threads", "1", "--device", "cpu"]


def saved(path):
    return [(each["role"], each["content"]) for each in json.loads(path.read_text())["messages"]]


def said(path, role="user"):
    return [content for speaker, content in saved(path) if speaker == role]


@pytest.fixture
def chat(tiny_model, tmp_path, monkeypatch):
    """Returns what was shown, and the prompts that the model got."""
    monkeypatch.chdir(tmp_path)

    def chat(*lines, flags=("--max-tokens", "4")):
        prompts, add = [], Engine.add
        with monkeypatch.context() as patch:
            patch.setattr(Engine, "add", lambda self, r: prompts.append(r.text) or add(self, r))
            command = ["chat", str(tiny_model), *SMALL, *flags]
            done = CliRunner().invoke(app, command, "\n".join(lines), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.output, prompts

    return chat


def test_keys_edit_and_recall_and_ctrl_c_stops_the_answer_alone(tmp_path):
    model = save_tagged_model(tmp_path / "model", 32_768)
    ids = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    # It writes only ~ and the escape character, and never ends.
    endless = ["--logit-bias", json.dumps({ids["~"]: 100, ids["ě"]: 100}), "--temperature", "1000"]
    endless += ["--top-k", "2", "--max-tokens", "30000", "--seed", "0"]
    command = [sys.executable, "-m", "hexinfer", "chat", model, *SMALL, *endless]
    with on_terminal(command, tmp_path) as terminal:

        def ask(*keys):
            terminal.process.send("".join((*keys, ENTER)))
            terminal.wait_for("~")
            terminal.wait_for("~~~")
            terminal.process.send(CTRL_C)
            assert "\x1b" not in terminal.wait_for(", stopped]")
            terminal.ready()

        terminal.ready()
        ask("helo", LEFT, "l")
        assert "Ctrl-D leaves" in terminal.press("never sent", CTRL_C)
        ask(UP, ALT_ENTER, "again")
        ask(pasted("one\rtwo"))
        ask('"""/three', ENTER, 'four"""')
        terminal.process.send("/he" + TAB)
        terminal.wait_for("lp")
        assert "/system TEXT" in terminal.enter()
        assert "Saved 8 messages" in terminal.enter("/save talk.json")
        terminal.process.send(CTRL_D)
        assert terminal.process.wait() == 0
    assert said(tmp_path / "talk.json") == ["hello", "hello\nagain", "one\ntwo", "/three\nfour"]
    answers = said(tmp_path / "talk.json", "assistant")
    assert all("~~~" in answer for answer in answers) and set("".join(answers)) == {"~", "\x1b"}


def test_a_full_context_drops_the_oldest_turns_and_says_so(chat, tmp_path):
    turns = [f"Question number {n}." for n in range(8)]
    flags = ("--max-tokens", "4", "--max-model-len", "160", "--system", "Be brief.")
    shown, prompts = chat(*turns[:7], "long " * 40, turns[7], "/save all", flags=flags)
    assert "no longer sees the oldest" in shown and shown.count("error:") == 1
    assert [prompt.count("Be brief.") for prompt in prompts] == [1] * 8
    assert turns[6] in prompts[-1] and turns[0] not in prompts[-1]
    assert said(tmp_path / "all") == turns


def test_a_saved_conversation_goes_on_as_it_would_have(chat):
    lines = ('/system """Be\r', 'brief."""\r', "/etc/hosts, café?", "/save 'my talk.json'", "More")
    _, (first, second, cleared) = chat(*lines, "/clear", '/system ""', "Hi", "/exit", "Unread")
    assert first == "<s>[system]Be\nbrief.</s>[user]/etc/hosts, café?</s>[assistant]"
    assert cleared == "<s>[user]Hi</s>[assistant]"
    assert chat("/load my talk.json", "More")[1] == [second]


def test_a_bad_command_or_file_is_refused_and_nothing_is_lost(chat, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "new").write_text('{"version": 2}')
    (tmp_path / "tool").write_text('{"version": 1, "messages": [{"role": "tool", "content": ""}]}')
    refusals = {
        "/sav x": "Did you mean /save?",
        "/save": "Put a file's name",
        "/save notes": "some other file",
        "/save no/folder": "No such file",
        "/load notes": "not JSON",
        "/load new": "newer hexinfer",
        "/load tool": "message 1 is not",
        "/image missing.png": "No such file",
        "/image notes": "reads only text",
    }
    shown, prompts = chat("First", *refusals, "Second")
    errors = [line for line in shown.splitlines() if line.startswith("error:")]
    assert all(cause in error for error, cause in zip(errors, refusals.values(), strict=True))
    assert "First" in prompts[1] and (tmp_path / "notes").read_text() == "mine"


def test_the_sampling_flags_give_the_librarys_answer(chat, tiny_model, tmp_path):
    settings = {"temperature": 0.8, "min_p": 0.02, "repetition_penalty": 1.5, "min_tokens": 12}
    settings |= {"presence_penalty": 1, "frequency_penalty": 1, "max_tokens": 12, "bad_words": "e"}
    chat("Hi", "/save out", flags=["--seed=3", *(f"--{k}={v}" for k, v in settings.items())])
    with LLM(tiny_model, seed=3, device="cpu", threads=1) as llm:
        [result] = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(**settings))
    assert said(tmp_path / "out", "assistant") == [result.outputs[0].content]
