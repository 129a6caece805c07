import math
import re

import pytest
from playwright.sync_api import expect

from support.chat_page import CONTEXT
from support.server import hosting, tiny_app, wait_until


def test_an_answer_streams_and_stopping_it_keeps_the_text_and_frees_the_engine(chat, server):
    chat.actor.will_ramble("**Well**")
    chat.send("Hello")
    expect(chat.last.locator("strong")).to_have_text("Well")
    expect(chat.last).to_have_attribute("aria-busy", "true")
    chat.button("Stop").click()
    expect(chat.last).to_contain_text("Stopped")
    wait_until(server.is_idle)
    chat.ask("Go on", "No")
    assert "**Well**" in chat.actor.prompts[-1]


def test_editing_and_retrying_keep_what_they_replace(chat):
    chat.ask("first", "one")
    chat.actor.will_say("two")
    chat.button("Retry").click()
    expect(chat.answers).to_have_text(["two"])
    chat.answered()
    chat.actor.will_say("three")
    chat.button("Edit").click()
    chat.tab.get_by_label("Edit the message").fill("second")
    chat.tab.keyboard.press("Enter")
    expect(chat.answers).to_have_text(["three"])
    assert "second" in chat.actor.prompts[-1] and "first" not in chat.actor.prompts[-1]
    chat.reload().button("Previous version").click()
    expect(chat.questions).to_have_text(["first"])
    expect(chat.answers).to_have_text(["two"])
    chat.button("Previous version").click()
    expect(chat.answers).to_have_text(["one"])


def test_markdown_is_rendered_code_can_be_copied_and_reasoning_is_folded(chat):
    text = "# Sum\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n```python\nif a < b:\n    pass\n```"
    chat.ask("Add", f"<think>Let me *see*</think>{text}")
    expect(chat.last.get_by_role("heading")).to_have_text("Sum")
    expect(chat.last.get_by_role("cell")).to_have_text(["1", "2"])
    expect(chat.last.locator(".hl-k")).to_have_text(["if", "pass"])
    chat.button("Copy the code").click()
    assert chat.clipboard() == "if a < b:\n    pass"
    chat.button("Copy").click()
    assert chat.clipboard() == text
    expect(chat.last.get_by_text("Let me")).to_be_hidden()
    chat.last.get_by_text("Reasoning").click()
    expect(chat.last.locator("em")).to_have_text("see")


def test_a_models_text_runs_no_script_and_loads_nothing(chat, server):
    html = f'<script>window.ran=1</script><img src="{server.url}/seen" onerror="window.ran=1">'
    requested = []
    chat.tab.on("request", lambda request: requested.append(request.url))
    chat.ask(html, f"{html} ![picture]({server.url}/seen) [link](javascript:window.ran=1) *end*")
    expect(chat.last.locator("em")).to_have_text("end")
    expect(chat.last).to_contain_text(html)
    expect(chat.questions).to_have_text([html])
    expect(chat.last.get_by_role("link")).to_have_text(["picture"])
    assert chat.tab.locator("#transcript :is(img, script), #conversations img").count() == 0
    assert chat.tab.evaluate("window.ran") is None
    assert f"{server.url}/seen" not in requested


def test_the_system_prompt_and_sampling_reach_the_model_and_new_chats(chat):
    chat.configure(System_prompt="Be brief.", Temperature=0, Most_tokens=3)
    chat.reload()
    with chat.tab.expect_request("**/chat/completions") as sent:
        chat.ask("Hi", "abcdef")
    assert sent.value.post_data_json["temperature"] == 0
    assert "Be brief." in chat.actor.prompts[-1]
    expect(chat.answers).to_have_text(["abc"])
    expect(chat.last).to_contain_text("Cut at the token limit")


def test_speed_context_and_cache_hits_are_the_servers_counts(chat, server):
    chat.ask("Count " * 10, "one")
    before = server.metric("vllm:prefix_cache_hits_total")
    chat.ask("Again", "two")
    hits = int(server.metric("vllm:prefix_cache_hits_total") - before)
    tokenizer = chat.actor.engine.engine.tokenizer
    prompt = len(tokenizer.encode(chat.actor.prompts[-1], add_special_tokens=False))
    assert hits > 60
    expect(chat.last).to_contain_text(f"{hits} of {prompt} prompt tokens cached")
    expect(chat.last).to_contain_text(re.compile(r"4 tokens · [\d.]+ tokens/s · first in"))
    expect(chat.tab.locator("#context")).to_have_text(f"{prompt + 4} of {CONTEXT:,} tokens")


def test_a_full_context_leaves_out_the_oldest_turns_and_says_so(chat):
    for letter in "abc":
        chat.ask(letter * 350, "ok")
    expect(chat.last).to_contain_text("The first 2 messages no longer fit")
    assert "aaa" not in chat.actor.prompts[-1] and "bbb" in chat.actor.prompts[-1]
    chat.ask("d" * CONTEXT, "ok")
    expect(chat.last).to_contain_text("maximum context length")


def test_each_tokens_alternatives_are_the_apis(chat, server):
    chat.button("Settings").click()
    chat.tab.get_by_label("Record each token's alternatives").check()
    chat.button("Done").click()
    chat.configure(Temperature=0, Most_tokens=3)
    chat.ask("Hi", "")
    chat.button("Show each token's alternatives").click()
    chat.tab.get_by_role("group", name="Tokens").press("ArrowRight")
    asked = {"temperature": 0, "max_tokens": 3, "logprobs": True, "top_logprobs": 5}
    with server.client() as client:
        messages = [{"role": "user", "content": "Hi"}]
        [choice] = client.chat.completions.create(model="tiny", messages=messages, **asked).choices
    shares = [math.exp(each.logprob) for each in choice.logprobs.content[1].top_logprobs]
    expect(chat.last.locator("td:last-child")).to_have_text([f"{each:.1%}" for each in shares])


def test_the_plan_shows_each_reason_and_memory_to_scale(chat):
    plan = chat.actor.engine.engine.plan
    chat.button("Plan").click()
    dialog = chat.tab.get_by_role("dialog")
    for decision in plan.decisions.values():
        expect(dialog).to_contain_text(decision.reason)
    expect(dialog.get_by_role("row", name="KV cache")).to_contain_text("16.0 MiB")
    bar, part = (dialog.locator(each).bounding_box() for each in (".memory-bar", "div > .overhead"))
    share = plan.memory.footprint.overhead / plan.memory.total
    assert part["width"] == pytest.approx(bar["width"] * share, abs=4 + 20 * share)


def test_it_asks_for_the_key_until_it_is_right_and_works_under_a_root_path(visit, actor):
    with hosting(tiny_app(actor.engine, api_keys=["sécret"], root_path="/llm")) as server:
        chat = visit(f"{server.url}/llm")
        field = chat.tab.get_by_role("textbox", name="API key")
        field.fill("wrong")
        field.press("Enter")
        expect(chat.notice).to_have_text("The server refused that key.")
        field.fill("sécret")
        field.press("Enter")
        chat.ready().ask("Hi", "*Hello*")
        expect(chat.reload().last.locator("em")).to_have_text("Hello")
        assert chat.tab.url.startswith(f"{server.url}/llm/#")
        assert "cret" not in chat.tab.evaluate("JSON.stringify(localStorage)")


def test_a_lost_server_is_named_and_retry_recovers(chat):
    chat.tab.context.set_offline(True)
    chat.ask("Hi", "Hello")
    expect(chat.last).to_contain_text("The server did not answer")
    chat.tab.context.set_offline(False)
    chat.button("Retry").click()
    expect(chat.answers).to_have_text(["Hello"])
    expect(chat.last).not_to_contain_text("did not answer")


def test_the_keyboard_alone_sends_stops_and_retries(chat):
    keyboard = chat.tab.keyboard
    chat.actor.will_ramble("So")
    for key in ("a", "Shift+Enter", "b", "Enter"):
        keyboard.press(key)
    expect(chat.last).to_contain_text("So.")
    keyboard.press("Escape")
    expect(chat.last).to_contain_text("Stopped")
    assert "a\nb" in chat.actor.prompts[-1]
    wait_until(lambda: not chat.actor.engine.engine.unfinished)
    chat.actor.will_say("Done")
    keyboard.press("Shift+Tab")
    keyboard.press("Enter")
    expect(chat.answers).to_have_text(["Done"])
    expect(chat.prompt).to_be_focused()


def test_it_fits_a_phone_and_follows_the_theme(chat):
    chat.tab.set_viewport_size({"width": 340, "height": 640})
    chat.ask("w" * 100, f"```\n{'long ' * 30}\n```\n\n{'x' * 100}")
    expect(chat.button("Copy the code")).to_be_in_viewport(ratio=1)
    for part in ("html", "#scroller"):
        assert chat.tab.locator(part).evaluate("it => it.scrollWidth <= it.clientWidth")
    chat.button("Conversations").click()
    chat.button("New chat").click()
    expect(chat.titles).to_be_hidden()
    root, light, dark = chat.tab.locator("html"), "rgb(255, 255, 255)", "rgb(23, 25, 28)"
    expect(root).to_have_css("background-color", light)
    chat.tab.emulate_media(color_scheme="dark")
    expect(root).to_have_css("background-color", dark)
    chat.button("Settings").click()
    chat.tab.get_by_label("Theme").select_option("Light")
    chat.reload()
    expect(root).to_have_css("background-color", light)
