// What is small and not a conversation: the theme, the settings of new chats, and the key.

const VERSION = 1;
const PREFIX = `hexinfer:${location.pathname}:v${VERSION}:`;

/** Each has an entry of its own, so that two tabs do not write over each other's. */
export function preference(name, area = "localStorage") {
  try {
    return JSON.parse(window[area].getItem(PREFIX + name));
  } catch {
    return null;
  }
}

/** Returns whether the browser took it. */
export function prefer(name, value, area = "localStorage") {
  try {
    window[area].setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export const storedKey = () => preference("key", "sessionStorage") ?? preference("key");

export function storeKey(key, { remember }) {
  prefer("key", key, "sessionStorage");
  prefer("key", remember ? key : null);
}
