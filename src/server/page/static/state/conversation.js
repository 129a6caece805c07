// A conversation, as it is stored.
//
// A message is {role, content}. A user's may have `images`, as data URLs. An answer may have
// `reasoning`, `tokens`, `stats` and `error`. Editing or retrying keeps what it replaces: the
// message there has `branches`, the other ways that the conversation went, and its own `place`.

export function newConversation(settings, messages = []) {
  return { id: newId(), revision: 0, updated: Date.now(), settings, messages };
}

// randomUUID is missing on plain HTTP.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export function titleOf({ messages, isCopy }) {
  const opening = messages[0]?.content.trim().slice(0, 80) || "Untitled";
  return isCopy ? `(copy) ${opening}` : opening;
}

/** Puts `message` at `index`, as a new branch. */
export function fork({ messages }, index, message) {
  const branches = detach(messages, index);
  messages.push(branches.length ? { ...message, branches, place: branches.length } : message);
}

export function switchBranch({ messages }, index, place) {
  const branches = detach(messages, index);
  const [[first, ...rest]] = branches.splice(place, 1);
  messages.push({ ...first, branches, place }, ...rest);
}

/** Cuts the messages off at `index`, and returns every branch from there. */
function detach(messages, index) {
  if (index === messages.length) return [];
  const [{ branches = [], place = 0, ...first }, ...rest] = messages.splice(index);
  return [...branches.slice(0, place), [first, ...rest], ...branches.slice(place)];
}

/** In OpenAI's form. */
export function apiMessages(system, messages) {
  const listed = messages.map(({ role, content, images, reasoning }) => {
    if (!images?.length) return { role, content, reasoning: reasoning || undefined };
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role, content: [...parts, { type: "text", text: content }] };
  });
  return system ? [{ role: "system", content: system }, ...listed] : listed;
}
