// The system prompt, sampling and the theme. A change takes effect at once.

import { byId } from "../dom.js";
import { prefer, preference } from "../state/preferences.js";
import { notify } from "./notices.js";

const dialog = byId("settings");
const fields = dialog.querySelector("form").elements;
const numbers = [...byId("sampling").querySelectorAll("input")];

export function showDefaults(sampling) {
  for (const field of numbers) field.placeholder = sampling[field.name] ?? field.placeholder;
}

export function setUpSettings(chat) {
  function apply(settings) {
    chat.configure(settings);
    remember("settings", settings);
  }

  byId("open-settings").onclick = () => {
    show(chat.conversation.settings);
    dialog.showModal();
  };
  byId("reset-settings").onclick = () => {
    show({});
    apply({});
  };
  dialog.onchange = ({ target }) => target.name && target.reportValidity() && apply(read());
  byId("theme").value = document.documentElement.dataset.theme = preference("theme") ?? "";
  byId("theme").onchange = ({ target }) => {
    document.documentElement.dataset.theme = target.value;
    remember("theme", target.value);
  };
}

function remember(name, value) {
  if (!prefer(name, value)) notify("preferences", "This browser did not store the settings for next time.");
}

function show({ system = "", sampling = {}, alternatives = false }) {
  fields.system.value = system;
  fields.alternatives.checked = alternatives;
  for (const field of numbers) field.value = sampling[field.name] ?? "";
}

function read() {
  const given = numbers.filter((field) => field.value && field.validity.valid);
  return {
    system: fields.system.value,
    alternatives: fields.alternatives.checked,
    sampling: Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber])),
  };
}
