// An answer token by token, shaded by how unlikely each was, with the alternatives to one.

import { element } from "../dom.js";

const STEPS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };
const percent = (probability) => `${(100 * probability).toFixed(1)}%`;
const visible = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥");

export function tokenView(tokens) {
  const table = element("table.alternatives");
  const spans = tokens.map(({ text, probability }, at) => {
    const properties = { title: percent(probability), onclick: () => choose(at) };
    const span = element("span", properties, visible(text), text.includes("\n") && "\n");
    span.style.setProperty("--doubt", 1 - probability);
    return span;
  });
  const text = element("div.tokens", { tabIndex: 0 }, ...spans);
  text.setAttribute("role", "group");
  text.setAttribute("aria-label", "Tokens. The arrow keys choose one.");
  table.setAttribute("aria-live", "polite");
  let chosen = 0;

  function choose(at) {
    spans[chosen].classList.remove("chosen");
    chosen = Math.max(0, Math.min(tokens.length - 1, at));
    spans[chosen].classList.add("chosen");
    const token = tokens[chosen];
    const isTaken = (other) => other.text === token.text && other.probability === token.probability;
    const listed = token.alternatives.some(isTaken) ? token.alternatives : [...token.alternatives, token];
    table.replaceChildren(
      element("caption", {}, `Token ${chosen + 1} of ${tokens.length}`),
      ...listed.map((each) => row(each, isTaken(each))),
    );
  }

  text.onkeydown = (event) => {
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    choose(chosen + STEPS[event.key]);
    spans[chosen].scrollIntoView({ block: "nearest" });
  };
  choose(0);
  return element("div.token-view", {}, text, table);
}

function row({ text, probability }, isTaken) {
  return element(
    isTaken ? "tr.taken" : "tr",
    {},
    element("th", { scope: "row" }, visible(text).replaceAll(" ", "·")),
    element("td", {}, element("meter", { value: probability })),
    element("td", {}, percent(probability)),
  );
}
