import json

from playwright.sync_api import expect

BLOCKED = """for (const name of ["indexedDB", "localStorage", "sessionStorage"]) {
  Object.defineProperty(window, name, {get() { throw new DOMException("", "SecurityError"); }});
}"""
UPGRADE = """() => new Promise((done) => {
  indexedDB.open("hexinfer:/", 2).onsuccess = ({target}) => done(target.result.close());
})"""


def test_conversations_outlast_a_reload_and_can_be_found_deleted_and_brought_back(chat):
    chat.ask("About cats", "Meow")
    chat.button("New chat").click()
    chat.ask("About dogs", "Woof")
    expect(chat.reload().answers).to_have_text(["Woof"])
    expect(chat.titles).to_have_text(["About dogs", "About cats"])
    chat.tab.get_by_role("searchbox").fill("meow")
    chat.titles.click()
    expect(chat.answers).to_have_text(["Meow"])
    for undone in (True, False):
        chat.titles.hover()
        chat.button("Delete About cats").click()
        expect(chat.titles).to_have_count(0)
        if undone:
            chat.button("Undo").click()
    expect(chat.reload().titles).to_have_text(["About dogs"])


def test_a_second_tab_follows_the_first_and_changes_in_both_are_both_kept(chat, visit):
    chat.ask("Start", "one")
    chat.stored()
    other = visit(chat.tab.url).ready()
    chat.ask("More", "two")
    expect(other.answers).to_have_text(["one", "two"])
    other.button("Edit").click()
    chat.ask("From the first", "three")
    chat.stored()
    other.actor.will_say("four")
    other.tab.get_by_label("Edit the message").fill("From the second")
    other.tab.keyboard.press("Enter")
    expect(other.notice).to_contain_text("Both are kept")
    expect(other.reload().answers).to_have_text(["one", "four"])
    expect(chat.reload().answers).to_have_text(["one", "two", "three"])
    expect(chat.titles).to_have_text(["(copy) Start", "Start"])


def test_a_full_store_is_reported_and_is_written_once_it_has_room(visit, browser, server):
    blank = visit(f"{server.url}/health").tab
    tools = blank.context.new_cdp_session(blank)
    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    chat = visit().ready()
    chat.ask("Keep this", "Yes")
    expect(chat.notice).to_contain_text("Not saved. This browser's storage is full.")
    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    chat.button("New chat").click()
    chat.ask("And this", "Yes")
    expect(chat.notice).to_be_hidden()
    expect(chat.reload().titles).to_have_text(["And this", "Keep this"])


def test_with_a_blocked_store_it_works_offers_a_file_and_warns_before_leaving(visit):
    chat = visit(script=BLOCKED).ready()
    expect(chat.notice).to_contain_text("will not be saved")
    chat.ask("Hi", "Hello")
    saved = json.loads(chat.export(chat.notice.get_by_text("Export", exact=True)).read_text())
    assert [message["content"] for message in saved["messages"]] == ["Hi", "Hello"]
    warnings = []
    chat.tab.on("dialog", lambda dialog: (warnings.append(dialog.type), dialog.accept()))
    chat.tab.reload()
    assert warnings == ["beforeunload"]


def test_a_newer_versions_store_is_left_alone(chat):
    chat.tab.evaluate(UPGRADE)
    chat.ask("Hi", "Hello")
    expect(chat.notice).to_contain_text("Not saved. A newer hexinfer")


def test_an_exported_file_can_be_imported_and_another_file_is_refused(chat, tmp_path):
    chat.configure(System_prompt="Be brief.")
    chat.ask("Köln?", "<think>Hm</think>Ja")
    exported = chat.export(chat.button("Export"))
    chat.configure(System_prompt="")
    (other := tmp_path / "other.json").write_text('{"version": 2, "messages": []}')
    chat.tab.locator("#import-file").set_input_files(other)
    expect(chat.notice).to_contain_text("other.json is not a saved conversation")
    chat.tab.locator("#import-file").set_input_files(exported)
    expect(chat.titles).to_have_count(2)
    assert chat.export(chat.button("Export")).read_text() == exported.read_text()
