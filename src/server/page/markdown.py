"""A model's Markdown as HTML that runs no script and loads nothing.

HTML in the text is shown as text, and an image becomes a link. The sanitiser then holds the result
to a list of tags, and the page's Content-Security-Policy stands behind both.
"""

import functools
from collections.abc import Sequence

import nh3
import pygments
from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

_TAGS = "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s span strong ul"
_TABLE_TAGS = "table tbody td th thead tr"
_ATTRIBUTES = {
    "a": {"href"},
    "code": {"class"},
    "ol": {"start"},
    "span": {"class"},
    "td": {"align"},
    "th": {"align"},
}
_SCHEMES = ("http://", "https://", "mailto:")
# A lexer's regular expressions hold the GIL, so only well-worn ones run, and on code of usual size.
_LANGUAGES = (
    "bash c c++ cpp cs csharp css cuda diff dockerfile go haskell html ini java javascript js json "
    "jsx kotlin lua make php py python r rb ruby rust scala sh shell sql swift toml ts typescript "
    "xml yaml zsh"
)
_LONGEST_CODE = 16_384
_LONGEST_LINE = 300


def to_html(text: str) -> str:
    return nh3.clean(
        _parser().render(text.encode(errors="replace").decode()),
        tags={*_TAGS.split(), *_TABLE_TAGS.split()},
        attributes=_ATTRIBUTES,
        link_rel="noopener noreferrer",
        set_tag_attribute_values={"a": {"target": "_blank"}},
    )


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(_SCHEMES)


@functools.cache
def _parser() -> MarkdownIt:
    parser = _Parser("js-default", {"html": False, "breaks": True, "highlight": _highlight})
    parser.add_render_rule("image", _image_as_link)
    parser.add_render_rule("th_open", _aligned_cell)
    parser.add_render_rule("td_open", _aligned_cell)
    return parser


def _image_as_link(renderer: RendererHTML, tokens: Sequence[Token], at: int, *_: object) -> str:
    address = escapeHtml(str(tokens[at].attrs["src"]))
    return f'<a href="{address}">{escapeHtml(tokens[at].content) or address}</a>'


def _aligned_cell(renderer: RendererHTML, tokens: Sequence[Token], at: int, *_: object) -> str:
    """The usual `style` attribute is against the page's policy."""
    side = str(tokens[at].attrs.get("style", "left")).removeprefix("text-align:")
    return f'<{tokens[at].tag} align="{side}">'


def _highlight(code: str, language: str, _: str) -> str:
    """Given an empty string, the parser escapes the code itself."""
    if language.lower() not in _LANGUAGES.split() or len(code) > _LONGEST_CODE:
        return ""
    if max(map(len, code.split("\n"))) > _LONGEST_LINE:
        return ""
    lexer = get_lexer_by_name(language, stripnl=False)
    return pygments.highlight(code, lexer, HtmlFormatter(nowrap=True, classprefix="hl-"))
