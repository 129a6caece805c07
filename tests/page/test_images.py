import contextlib

from playwright.sync_api import expect

from hexinfer import EngineOptions
from hexinfer.engine import AsyncEngine
from hexinfer.wiring import build_engine
from support.server import hosting, tiny_app
from support.vision import VisionModel, picture, saved


def test_attached_images_reach_the_model_once_and_outlast_a_reload(visit, tmp_path):
    model = VisionModel("idefics3", tmp_path)
    engine = build_engine(model.folder, EngineOptions(device="cpu", threads=1))
    files = [saved(picture(40, 30, seed)) for seed in range(3)] + [b"text"]
    with contextlib.closing(AsyncEngine(engine)) as served, hosting(tiny_app(served)) as server:
        chat = visit(server.url).ready()
        chat.configure(Most_tokens=2)
        with chat.tab.expect_file_chooser() as chooser:
            chat.button("Attach an image").click()
        chooser.value.set_files(
            [
                {"name": f"{at}.png", "mimeType": "image/png", "buffer": file}
                for at, file in enumerate(files)
            ]
        )
        expect(chat.notice).to_contain_text("3.png is not an image")
        chat.button("Remove image 2").click()
        for count, text in enumerate(("What?", "Why?"), 1):
            chat.send(text)
            expect(chat.answers).to_have_count(count)
            chat.answered()
            expect(chat.reload().questions.get_by_role("img")).to_have_count(2)
            assert engine.stats().encoded_images == 2


def test_a_text_model_offers_no_attaching(chat):
    expect(chat.button("Attach an image")).to_be_hidden()
