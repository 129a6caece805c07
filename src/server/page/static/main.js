// The wiring: `state/` holds and stores, `chat.js` acts, and each of `views/` draws one part.

import { describeModel } from "./api.js";
import { Chat } from "./chat.js";
import { byId, icon } from "./dom.js";
import { Library } from "./state/library.js";
import { acceptImages, setUpComposer } from "./views/composer.js";
import { dismiss, notify, reportStorage } from "./views/notices.js";
import { showPlan } from "./views/plan.js";
import { setUpSettings, showDefaults } from "./views/settings.js";
import { setUpSidebar } from "./views/sidebar.js";
import { setUpTranscript } from "./views/transcript.js";

const RETRY_MS = 1500;
const library = new Library();
const chat = new Chat(library);

async function connect() {
  try {
    const model = await describeModel();
    dismiss("server");
    byId("model-name").textContent = model.name;
    document.title = `${model.name} · hexinfer`;
    chat.context = model.plan.max_model_len;
    showPlan(model.plan);
    showDefaults(model.sampling);
    acceptImages(model.takes_images);
    chat.dispatchEvent(new Event("connect"));
  } catch (error) {
    if (error.code === 401) return notify("server", error.message, { "Enter the key": connect });
    notify("server", error.code === 503 ? "The model is loading…" : error.message);
    setTimeout(connect, RETRY_MS);
  }
}

/** The address names the conversation, so that a reload or a bookmark comes back to it. */
function followAddress() {
  const openNamed = () => chat.open(library.get(location.hash.slice(1)));
  const name = () => {
    const { id, messages } = chat.conversation;
    const hash = messages.length ? `#${id}` : "";
    if (hash !== location.hash) history.replaceState(null, "", hash || location.pathname);
  };
  addEventListener("hashchange", openNamed);
  chat.addEventListener("change", name);
  library.addEventListener("copy", name);
  openNamed();
}

for (const button of document.querySelectorAll("[data-icon]")) button.prepend(icon(button.dataset.icon));
reportStorage(library);
setUpSettings(chat);
await library.load();
setUpSidebar(chat, library);
setUpTranscript(chat);
setUpComposer(chat);
followAddress();
connect();
