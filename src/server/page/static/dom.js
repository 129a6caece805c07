// Making elements. A string child is always text, never markup.

const ICONS = {
  chart: "M5 20v-8M12 20V4M19 20V9",
  check: "M5 13l4.5 4.5L19 7",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM15 5V4H4v11h1",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  edit: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  image: "M4 5h16v14H4zM4 16l5-5 5 5 2-2 4 4M15.5 9h.1",
  menu: "M4 7h16M4 12h16M4 17h16",
  next: "M10 6l6 6-6 6",
  plus: "M12 5v14M5 12h14",
  previous: "M14 6l-6 6 6 6",
  retry: "M19.5 14a8 8 0 1 1-1.5-7.5L20 9M20 4v5h-5",
  send: "M12 19V5M6 11l6-6 6 6",
  sliders: "M4 8h16M4 16h16M9 5v6M15 13v6",
  stop: "M8 8h8v8H8zM10 10h4v4h-4zM12 11v2",
  tokens: "M4 6h6v4H4zM14 6h6v4h-6zM4 14h10v4H4zM18 14h2v4h-2z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  upload: "M12 16V5M7 9l5-5 5 5M5 20h14",
};
const SVG = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);

/** `name` may carry classes, as in "p.hint". Children that are false or null are left out. */
export function element(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  if (classes.length) made.classList.add(...classes);
  made.append(...children.filter(Boolean));
  return made;
}

export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  svg.appendChild(document.createElementNS(SVG, "path")).setAttribute("d", ICONS[name]);
  return svg;
}

export function iconButton(name, label, onclick) {
  const button = element("button", { type: "button", title: label, onclick }, icon(name));
  button.setAttribute("aria-label", label);
  return button;
}

export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    await copy(text());
    button.focus();
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Plain HTTP to another machine, as from a phone, has only the older way.
  const field = document.body.appendChild(element("textarea.unseen", { value: text }));
  field.select();
  document.execCommand("copy");
  field.remove();
}

/** The field grows with its text, and Enter submits its form unless the keyboard is on a screen. */
export function messageField(field) {
  field.addEventListener("input", () => fit(field));
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
  return field;
}

export function fit(field) {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
