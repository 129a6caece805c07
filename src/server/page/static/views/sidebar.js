// The list of conversations, which is a drawer on a narrow screen.

import { byId, element, iconButton } from "../dom.js";
import { newConversation, titleOf } from "../state/conversation.js";
import { fromFile } from "../state/file.js";
import { dismiss, exportConversation, notify } from "./notices.js";

export function setUpSidebar(chat, library) {
  let drawn;

  function open(conversation) {
    setDrawer(false);
    chat.open(conversation);
    if (matchMedia("(pointer: fine)").matches) byId("prompt").focus();
  }

  async function remove(conversation) {
    await chat.delete(conversation);
    if (library.get(conversation.id)) return;
    const undo = () => {
      dismiss("deleted");
      library.save(conversation);
      open(conversation);
    };
    dismiss("deleted");
    notify("deleted", `Deleted “${titleOf(conversation)}”.`, { Undo: undo });
    byId("new-chat").focus();
  }

  function row({ id, title, isOpen }) {
    const link = element("a", { href: `#${id}`, title, dir: "auto" }, title);
    link.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      open(library.get(id));
    };
    if (isOpen) link.setAttribute("aria-current", "page");
    return element("li", {}, link, iconButton("trash", `Delete ${title}`, () => remove(library.get(id))));
  }

  function draw() {
    const sought = byId("search").value.toLowerCase();
    const rows = library
      .newestFirst()
      .filter(({ messages }) => !sought || messages.some((m) => m.content.toLowerCase().includes(sought)))
      .map((each) => ({ id: each.id, title: titleOf(each), isOpen: each === chat.conversation }));
    byId("export").disabled = !chat.conversation?.messages.length;
    // Drawing the same again would only take the keyboard's focus away.
    if (drawn === (drawn = JSON.stringify(rows))) return;
    byId("conversations").replaceChildren(...rows.map(row));
  }

  async function importFile({ target }) {
    const [file] = target.files;
    try {
      const { system, messages } = fromFile(await file.text());
      const conversation = newConversation({ ...chat.conversation.settings, system }, messages);
      library.save(conversation);
      open(conversation);
      dismiss("import");
    } catch (error) {
      setDrawer(false);
      notify("import", `${file.name} is not a saved conversation. ${error.message}`);
    }
    target.value = "";
  }

  library.addEventListener("change", draw);
  chat.addEventListener("change", draw);
  byId("search").oninput = draw;
  byId("new-chat").onclick = () => open();
  byId("export").onclick = () => exportConversation(chat.conversation);
  byId("import").onclick = () => byId("import-file").click();
  byId("import-file").onchange = importFile;
  byId("menu").onclick = () => setDrawer(true);
  byId("scrim").onclick = () => setDrawer(false);
  byId("sidebar").onkeydown = (event) => event.key === "Escape" && setDrawer(false);
}

function setDrawer(open) {
  if (open === document.body.classList.contains("drawer-open")) return;
  document.body.classList.toggle("drawer-open", open);
  document.querySelector("main").inert = open;
  byId("menu").setAttribute("aria-expanded", open);
  byId(open ? "new-chat" : "menu").focus();
}
