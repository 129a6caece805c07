// The open conversation's messages. The view follows an answer unless the reader has scrolled up.

import { byId } from "../dom.js";
import { answerView, questionView } from "./messages.js";

const NEAR_THE_END_PX = 40;

export function setUpTranscript(chat) {
  const [scroller, transcript] = [byId("scroller"), byId("transcript")];
  let views = [];
  let following = true;
  let lastTop = 0;

  function draw() {
    const { messages } = chat.conversation;
    const hadFocus = transcript.contains(document.activeElement);
    const kept = views.filter((view, at) => view.message === messages[at]).length;
    if (chat.busy && kept < messages.length) following = true;
    for (const view of views.splice(kept)) view.element.remove();
    for (const message of messages.slice(kept)) {
      const view = (message.role === "user" ? questionView : answerView)(chat, message, views.length);
      views.push({ ...view, message });
      transcript.append(view.element);
    }
    for (const view of views) view.update();
    byId("welcome").hidden = messages.length > 0;
    if (hadFocus && !transcript.contains(document.activeElement)) {
      const step = !chat.busy && views[kept]?.element.querySelector(".branches :enabled");
      (step || byId("prompt")).focus();
    }
  }

  chat.addEventListener("open", () => {
    transcript.replaceChildren();
    [views, following] = [[], true];
  });
  chat.addEventListener("change", draw);
  chat.addEventListener("connect", draw); // what could not be rendered without the key
  chat.addEventListener("progress", () => views.at(-1).update());
  chat.addEventListener("answer", () => {
    const { content, error } = chat.conversation.messages.at(-1);
    byId("announcer").textContent = error ?? content;
  });

  scroller.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    const atEnd = scrollHeight - scrollTop - clientHeight < NEAR_THE_END_PX;
    following = atEnd || (following && scrollTop >= lastTop);
    lastTop = scrollTop;
  };
  // Opening a fold is no reason to scroll past it.
  transcript.addEventListener("click", () => (following &&= chat.busy), { capture: true });
  new ResizeObserver(() => following && scroller.scrollTo(0, scroller.scrollHeight)).observe(transcript);
}
