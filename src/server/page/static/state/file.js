// A conversation as a file. The terminal chat's /save and /load use the same form.

import { apiMessages } from "./conversation.js";

const VERSION = 1;

export function toFile({ settings, messages }) {
  const file = { version: VERSION, messages: apiMessages(settings.system, messages) };
  return `${JSON.stringify(file, null, 2)}\n`;
}

/** Returns the system prompt and the other messages, or throws. */
export function fromFile(text) {
  const file = JSON.parse(text);
  if (file?.version !== VERSION || !Array.isArray(file.messages)) {
    throw new Error(`It needs "version": ${VERSION} and a list of "messages".`);
  }
  const messages = file.messages.map(readMessage);
  return { system: messages[0]?.role === "system" ? messages.shift().content : "", messages };
}

function readMessage(message, index) {
  const { role, content, reasoning = "" } = message ?? {};
  const parts = Array.isArray(content) ? content : [{ type: "text", text: content }];
  const texts = parts.filter((part) => part?.type === "text").map((part) => part.text);
  const images = parts.filter((part) => part?.type !== "text").map((part) => part?.image_url?.url);
  const valid =
    ["user", "assistant", ...(index ? [] : ["system"])].includes(role) &&
    [...texts, reasoning ?? ""].every((text) => typeof text === "string") &&
    images.every((url) => typeof url === "string" && url.startsWith("data:image/"));
  if (!valid) throw new Error(`Message ${index + 1} is not a user's or an assistant's text or image.`);
  return { role, content: texts.join("\n"), images, reasoning };
}
