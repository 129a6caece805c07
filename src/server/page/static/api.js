// Calls to the server. Addresses are relative, so the page works under any root path.

import { storedKey } from "./state/preferences.js";
import { askForKey } from "./views/key.js";

export class ApiError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

const UNREACHABLE = "The server did not answer. Check that it is running.";
let key = storedKey();

async function call(path, body, { signal, mayAsk = true } = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header is bytes, and the server reads a key's as UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(path, request).catch(() => {
    throw new ApiError(UNREACHABLE, "unreachable");
  });
  if (response.ok) return response;
  if (response.status === 401 && mayAsk) {
    key = await askForKey({ refused: Boolean(key) });
    if (key) return call(path, body, { signal });
    throw new ApiError("This server needs its API key.", 401);
  }
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  throw new ApiError(message, error?.code ?? response.status);
}

export const describeModel = async () => (await call("page/model")).json();

export async function renderMarkdown(text) {
  return (await (await call("page/markdown", { text }, { mayAsk: false })).json()).html;
}

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(body, signal) {
  const response = await call("v1/chat/completions", { ...body, stream: true }, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection closed before the answer ended.", "unreachable");
    const events = (unfinished + value).split("\n\n");
    unfinished = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
}
