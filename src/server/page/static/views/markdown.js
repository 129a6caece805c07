// Markdown that may still be growing. The server renders and sanitises it.
//
// That takes time from the model, so it is asked for a few times a second at most. In between, new
// text is added as it is.

import { renderMarkdown } from "../api.js";
import { copyButton, element } from "../dom.js";

const SHORTEST_PAUSE_MS = 250;
const PAUSE_PER_RENDER_TIME = 10;
// The one place where a string may become markup: the page's policy refuses any other.
const policy = window.trustedTypes?.createPolicy("markdown", { createHTML: (html) => html });

export class MarkdownView {
  element = element("div.markdown", { dir: "auto" });
  #text = "";
  #rendered = "";
  #tail = this.element.appendChild(element("span.tail"));
  #growing = false;
  #working = false;
  #resume;

  show(text, { growing = false } = {}) {
    this.#text = text;
    this.#growing = growing;
    this.#showTail();
    if (!growing) this.#resume?.();
    if (!this.#working) this.#catchUp();
  }

  async #catchUp() {
    this.#working = true;
    while (this.#rendered !== this.#text) {
      const [text, began] = [this.#text, performance.now()];
      const html = await renderMarkdown(text).catch(() => null);
      if (html === null) this.#showPlain();
      else this.#showHtml(text, html);
      if (this.#growing) {
        const pause = Math.max(SHORTEST_PAUSE_MS, PAUSE_PER_RENDER_TIME * (performance.now() - began));
        await new Promise((resume) => setTimeout((this.#resume = resume), pause));
      }
      if (html === null && text === this.#text) break;
    }
    this.#working = false;
  }

  /** With no server, or too much text for it, nothing is hidden. */
  #showPlain() {
    if (this.#rendered === this.#text) return;
    this.element.append(this.#tail);
    this.#showTail();
  }

  #showHtml(text, html) {
    const parsed = element("template", { innerHTML: policy?.createHTML(html) ?? html });
    const blocks = [...parsed.content.children];
    const old = [...this.element.children].filter((block) => block !== this.#tail);
    this.#tail.remove();
    // Blocks that are the same stay, and with them a selection or the keyboard's focus.
    blocks.forEach((block, at) => {
      const source = block.outerHTML;
      if (old[at]?.source === source) return;
      const made = Object.assign(withCodeBars(block), { source });
      if (old[at]) old[at].replaceWith(made);
      else this.element.append(made);
    });
    for (const block of old.slice(blocks.length)) block.remove();
    this.#rendered = text;
    this.#placeTail();
    this.#showTail();
  }

  #placeTail() {
    const last = [...this.element.querySelectorAll("p, li, td, h1, h2, h3, h4, pre > code")].at(-1);
    const midLine = !this.#rendered.endsWith("\n");
    (last && (midLine || last.matches("code")) ? last : this.element).append(this.#tail);
  }

  #showTail() {
    this.#tail.textContent = this.#text.slice(this.#rendered.length);
  }
}

function withCodeBars(block) {
  const holder = element("div", {}, block);
  for (const code of holder.querySelectorAll("pre > code")) {
    const [pre, figure] = [code.parentElement, element("figure.code")];
    const language = element("span", {}, code.className.replace("language-", ""));
    // The last newline would run a command that is pasted into a shell.
    const copy = copyButton("Copy the code", () => code.textContent.replace(/\n$/, ""));
    pre.replaceWith(figure);
    figure.append(element("figcaption", {}, language, copy), pre);
  }
  return holder.firstChild;
}
