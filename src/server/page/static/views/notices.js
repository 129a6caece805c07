// Banners under the header, one for each topic.

import { byId, download, element, iconButton } from "../dom.js";
import { toFile } from "../state/file.js";

const STORAGE_FAULTS = {
  QuotaExceededError: "This browser's storage is full. Delete some conversations to make room.",
  VersionError: "A newer hexinfer wrote this browser's conversations, and they are left as they are.",
};

export const dismiss = (topic) => byId(`notice-${topic}`)?.remove();

/** `actions` maps a button's label to what it does. */
export function notify(topic, text, actions = {}) {
  if (byId(`notice-${topic}`)?.firstChild.textContent === text) return;
  dismiss(topic);
  const notice = element(
    "div.notice",
    { id: `notice-${topic}` },
    element("span", {}, text),
    ...Object.entries(actions).map(([label, onclick]) => element("button.outlined", { onclick }, label)),
    iconButton("close", "Dismiss", () => dismiss(topic)),
  );
  notice.setAttribute("role", "alert");
  byId("notices").append(notice);
}

export const exportConversation = (conversation) =>
  download(`chat-${conversation.id}.json`, toFile(conversation));

export function reportStorage(library) {
  let failing = false;
  library.addEventListener("failure", ({ detail: error }) => {
    const cause = STORAGE_FAULTS[error?.name] ?? "This browser does not let the page store anything.";
    failing = library.unsaved.size > 0;
    if (!failing) return notify("storage", `${cause} New conversations will not be saved.`);
    const actions = { Export: () => library.unsaved.forEach(exportConversation) };
    notify("storage", `Not saved. ${cause} Export it before you close this tab.`, actions);
  });
  library.addEventListener("change", () => {
    if (!failing || library.unsaved.size) return;
    failing = false;
    dismiss("storage");
  });
  library.addEventListener("copy", () => {
    notify("copy", "Another tab changed this conversation too. Both are kept, and this one is the copy.");
  });
  addEventListener("beforeunload", (event) => {
    if (library.unsaved.size || library.held.size) event.preventDefault();
  });
}
