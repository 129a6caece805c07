// One message. Each view has an `element`, and `update` brings it in line with its message.

import { copyButton, element, fit, iconButton, messageField } from "../dom.js";
import { MarkdownView } from "./markdown.js";
import { tokenView } from "./tokens.js";

const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

export function questionView(chat, message, index) {
  const images = (message.images ?? []).map((src) => element("img", { src, alt: "An attached image" }));
  const bubble = element("div.bubble", { dir: "auto" }, ...images, message.content);
  const edit = iconButton("edit", "Edit", () => {
    const editor = editorOf(message.content, (content) => {
      editor.replaceWith(bubble, footer);
      chat.setEditing(false);
      if (content === null) edit.focus();
      else chat.stop().then(() => chat.ask(index, content, message.images));
    });
    chat.setEditing(true);
    article.replaceChildren(editor);
    fit(editor.elements[0]);
    editor.elements[0].focus();
  });
  const copy = copyButton("Copy", () => message.content);
  const footer = element("footer", {}, branchSwitch(chat, message, index), copy, edit);
  const article = element("article.question", { ariaLabel: "You" }, bubble, footer);
  return { element: article, update() {} };
}

export function answerView(chat, message, index) {
  const [reasoning, content] = [new MarkdownView(), new MarkdownView()];
  const summary = element("summary");
  const fold = element("details.reasoning", { ontoggle: () => update() }, summary, reasoning.element);
  const [leftOut, error, stats] = [element("p.hint"), element("p.error"), element("span.stats")];
  let tokens;
  const showTokens = iconButton("tokens", "Show each token's alternatives", () => {
    tokens ??= tokenView(message.tokens);
    const showing = !tokens.isConnected;
    if (showing) content.element.replaceWith(tokens);
    else tokens.replaceWith(content.element);
    showTokens.setAttribute("aria-pressed", showing);
  });
  const actions = element(
    "span.actions",
    {},
    branchSwitch(chat, message, index),
    copyButton("Copy", () => message.content),
    iconButton("retry", "Retry", () => chat.stop().then(() => chat.answer(index))),
    showTokens,
  );
  const parts = [leftOut, fold, content.element, error, element("footer", {}, actions, stats)];
  const article = element("article.answer", { ariaLabel: "The model" }, ...parts);

  function update() {
    const growing = chat.busy && message === chat.conversation.messages.at(-1);
    article.setAttribute("aria-busy", growing);
    fold.hidden = !message.reasoning;
    summary.textContent = growing && !message.content ? "Reasoning…" : "Reasoning";
    if (fold.open) reasoning.show(message.reasoning, { growing });
    content.show(message.content, { growing });
    error.textContent = message.error ?? "";
    actions.hidden = growing;
    showTokens.hidden = !message.tokens?.length;
    stats.textContent = describe(message, growing);
    const cut = message.stats?.prompt && message.stats.leftOut;
    leftOut.textContent = cut ? `The first ${count(cut, "message")} no longer fit the context.` : "";
  }

  return { element: article, update };
}

function describe({ stats, error }, growing) {
  if (!stats) return "";
  const { prompt, cached, completion, seconds, firstToken, finish, context } = stats;
  const limit = prompt + completion >= context ? "the end of the context" : "the token limit";
  const phrases = [
    finish === "stopped" && "Stopped",
    finish === "length" && `Cut at ${limit}`,
    !finish && !growing && !error && "Unfinished",
    completion && count(completion, "token"),
    seconds > firstToken && `${((completion - 1) / (seconds - firstToken)).toFixed(1)} tokens/s`,
    firstToken && `first in ${firstToken.toFixed(2)} s`,
    cached !== undefined && `${cached.toLocaleString()} of ${count(prompt, "prompt token")} cached`,
  ];
  return phrases.filter(Boolean).join(" · ");
}

function branchSwitch(chat, { branches, place }, index) {
  if (!branches) return null;
  const step = (name, label, to) => {
    const button = iconButton(name, label, () => chat.stop().then(() => chat.switchBranch(index, to)));
    return Object.assign(button, { disabled: to < 0 || to > branches.length });
  };
  return element(
    "span.branches",
    {},
    step("previous", "Previous version", place - 1),
    `${place + 1} / ${branches.length + 1}`,
    step("next", "Next version", place + 1),
  );
}

/** `done` gets the new text, or null. */
function editorOf(value, done) {
  const field = messageField(element("textarea", { value, ariaLabel: "Edit the message", dir: "auto" }));
  const cancel = element("button", { type: "button", onclick: () => done(null) }, "Cancel");
  const buttons = element("div.row", {}, cancel, element("button.primary", {}, "Send"));
  const onsubmit = (event) => {
    event.preventDefault();
    done(field.value);
  };
  const onkeydown = (event) => event.key === "Escape" && done(null);
  return element("form.editor", { onsubmit, onkeydown }, field, buttons);
}
