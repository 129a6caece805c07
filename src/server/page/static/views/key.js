// Asking for the server's API key.

import { byId } from "../dom.js";
import { storeKey } from "../state/preferences.js";

/** Resolves to the key, or to null if the dialog is dismissed. */
export async function askForKey({ refused }) {
  const dialog = byId("key");
  const fields = dialog.querySelector("form").elements;
  byId("key-refused").hidden = !refused;
  dialog.returnValue = "";
  if (!dialog.open) dialog.showModal();
  fields.key.select();
  await new Promise((closed) => dialog.addEventListener("close", closed, { once: true }));
  if (!dialog.returnValue) return null;
  const key = fields.key.value.trim();
  storeKey(key, { remember: fields.remember.checked });
  return key;
}
