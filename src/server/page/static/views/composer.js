// Where a message is typed, with its images and the share of the context that is used.

import { byId, element, fit, iconButton, messageField } from "../dom.js";
import { readImage } from "../state/images.js";
import { dismiss, notify } from "./notices.js";

let images = [];

export function acceptImages(accepted) {
  byId("attach").hidden = !accepted;
}

export function setUpComposer(chat) {
  const prompt = messageField(byId("prompt"));

  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (chat.busy || !(prompt.value.trim() || images.length)) return;
    chat.send(prompt.value, images);
    prompt.value = "";
    fit(prompt);
    setImages([]);
  };
  byId("stop").onclick = () => chat.stop();
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.target.closest("dialog, nav") && !event.isComposing) chat.stop();
  });
  chat.addEventListener("change", () => {
    if (byId(chat.busy ? "send" : "stop") === document.activeElement) prompt.focus();
    byId("send").hidden = chat.busy;
    byId("stop").hidden = !chat.busy;
  });
  for (const name of ["change", "progress"]) chat.addEventListener(name, () => showContext(chat));

  byId("attach").onclick = () => byId("attach-file").click();
  byId("attach-file").onchange = ({ target }) => attach([...target.files]).then(() => (target.value = ""));
  prompt.onpaste = (event) => {
    // A word processor puts a picture of the text beside the text.
    if (!event.clipboardData.types.includes("text/plain")) takeFiles(event, event.clipboardData);
  };
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
  if (matchMedia("(pointer: fine)").matches) prompt.focus();
}

function showContext({ conversation }) {
  const stats = conversation.messages.findLast((message) => message.stats?.prompt)?.stats;
  const label = byId("context");
  label.hidden = !stats;
  if (!stats) return;
  const used = stats.prompt + stats.completion;
  Object.assign(label.firstChild, { max: stats.context, value: used });
  label.lastChild.textContent = `${used.toLocaleString()} of ${stats.context.toLocaleString()} tokens`;
}

function takeFiles(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  attach([...files]);
}

async function attach(files) {
  if (byId("attach").hidden) return notify("image", "This model does not take images.");
  dismiss("image");
  for (const file of files) {
    const url = await readImage(file).catch(() => notify("image", `${file.name} is not an image.`));
    if (url) setImages([...images, url]);
  }
  byId("prompt").focus();
}

function setImages(urls) {
  images = urls;
  const previews = images.map((src, at) =>
    element(
      "div",
      {},
      element("img", { src, alt: `Attached image ${at + 1}` }),
      iconButton("close", `Remove image ${at + 1}`, () => {
        setImages(images.filter((_, other) => other !== at));
        byId("prompt").focus();
      }),
    ),
  );
  byId("attachments").replaceChildren(...previews);
}
