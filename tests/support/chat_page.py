"""The chat page as a user works it, and a scripted model for it."""

import time

from playwright.sync_api import expect

from support.actor import Actor

CONTEXT = 1024


class PageActor(Actor):
    def __init__(self, model):
        super().__init__(model)
        speak, self._rambling = self._speaker.visit, False

        def visit(logits):
            time.sleep(0.1 * (self._rambling and len(self._speaker.script) < CONTEXT))
            speak(logits)

        self._speaker.visit = visit

    def will_say(self, text):
        self._rambling = False
        super().will_say(text)

    def will_ramble(self, opening):
        """After `opening` it writes dots slowly, for longer than a test lasts."""
        self.will_say(opening + "." * CONTEXT)
        self._rambling = True


class ChatPage:
    def __init__(self, tab, actor):
        self.tab, self.actor = tab, actor
        self.prompt = tab.get_by_role("textbox", name="Message", exact=True)
        self.questions = tab.locator(".bubble")
        self.answers = tab.locator(".answer > .markdown")
        self.last = tab.locator(".answer").last
        self.notice = tab.get_by_role("alert")
        self.titles = tab.locator("#conversations a")

    def ready(self):
        expect(self.tab.get_by_role("heading", name="tiny")).to_be_visible()
        return self

    def button(self, name):
        return self.tab.get_by_role("button", name=name, exact=True).last

    def send(self, text):
        self.prompt.fill(text)
        self.prompt.press("Enter")

    def ask(self, question, answer):
        self.actor.will_say(answer)
        self.send(question)
        self.answered()

    def answered(self):
        expect(self.last).to_have_attribute("aria-busy", "false")

    def reload(self):
        self.stored()
        self.tab.reload()
        return self.ready()

    def stored(self):
        """Waits until leaving would draw no warning."""
        leaves = "dispatchEvent(new Event('beforeunload', {cancelable: true}))"
        self.tab.wait_for_function(f"() => {leaves}")

    def configure(self, **fields):
        self.button("Settings").click()
        for label, value in fields.items():
            self.tab.get_by_label(label.replace("_", " ")).fill(str(value))
        self.button("Done").click()

    def clipboard(self):
        return self.tab.evaluate("navigator.clipboard.readText()")

    def export(self, button):
        with self.tab.expect_download() as download:
            button.click()
        return download.value.path()
