"""The page's files and its Markdown. `tests/page` drives the page itself."""

import json
from contextlib import closing
from html.parser import HTMLParser

import pytest

from hexinfer.server.page.markdown import to_html
from hexinfer.server.settings import MAX_MARKDOWN_LENGTH
from support.server import hosting, router_app

MARKDOWN = "/page/markdown"


def elements(html):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(html)
    return found


def test_the_files_need_no_key_and_whatever_comes_from_the_server_does(scripted):
    with closing(scripted.send("/", headers={})) as sent:
        headers = sent.getresponse().headers
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert scripted.ask("/", headers={"If-None-Match": headers["ETag"]}) == (304, "")
    assert scripted.ask("/page/main.js", headers={})[0] == 200
    assert scripted.ask("/page/model", headers={})[0] == 401
    assert scripted.ask(MARKDOWN, {"text": "a"}, headers={})[0] == 401
    assert scripted.ask("/page/../files.py")[0] == 404


def test_the_router_serves_the_page_too(scripted):
    with hosting(router_app([scripted], [scripted])) as router:
        router.key = scripted.key
        assert router.ask("/") == scripted.ask("/")
        assert router.ask("/page/model") == scripted.ask("/page/model")
        assert json.loads(router.ask(MARKDOWN, {"text": "*a*"})[1])["html"] == "<p><em>a</em></p>\n"


@pytest.mark.parametrize(
    ("text", "status"),
    [("\ud800", 200), (None, 400), ("a" * (MAX_MARKDOWN_LENGTH + 1), 400)],
    ids=["half a character", "missing", "too long"],
)
def test_markdown_is_any_string_up_to_a_limit(scripted, text, status):
    assert scripted.ask(MARKDOWN, {"text": text})[0] == status


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script> <img src=x onerror=alert(1)> <style>p{}</style>",
        "[a](javascript:alert(1)) [b](JAVA&#x53;CRIPT:alert(1)) [c](data:text/html,x)",
        "[a](/v1/models) [b](//host.example) ![c](data:image/png;base64,AAAA)",
    ],
)
def test_html_and_links_that_are_not_to_the_web_stay_text(text):
    assert elements(to_html(text)) == [("p", {})]


def test_an_image_becomes_a_link_and_a_fence_keeps_its_name_in_its_place():
    link = {"href": "https://a.example/b.png", "target": "_blank", "rel": "noopener noreferrer"}
    assert elements(to_html("![<b>](https://a.example/b.png)")) == [("p", {}), ("a", link)]
    fenced = elements(to_html('```"onclick="a\n</code><b>\n```'))
    assert fenced == [("pre", {}), ("code", {"class": 'language-"onclick="a'})]
