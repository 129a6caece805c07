// The open conversation, and what a user can do to it.

import { writeAnswer } from "./state/answer.js";
import { fork, newConversation, switchBranch } from "./state/conversation.js";
import { preference } from "./state/preferences.js";

const SAVE_EVERY_MS = 2000;

/**
 * Fires "open" for another conversation, "change" for other messages, "progress" for more tokens and
 * "answer" when one has ended.
 */
export class Chat extends EventTarget {
  conversation;
  /** The model's context length, once it is known. */
  context;
  #library;
  /** An answer goes on while another conversation is open. */
  #running = new Map();

  constructor(library) {
    super();
    this.#library = library;
    library.addEventListener("replace", ({ detail: id }) => {
      if (id === this.conversation?.id) this.open(library.get(id));
    });
  }

  get busy() {
    return this.#running.has(this.conversation);
  }

  open(conversation) {
    this.#release(this.conversation);
    this.conversation = conversation ?? newConversation(preference("settings") ?? {});
    this.#fire("open");
    this.#fire("change");
  }

  /** While a message is being edited, another tab's changes must not take the editor away. */
  setEditing(editing) {
    if (editing) this.#library.held.add(this.conversation);
    else this.#release(this.conversation);
  }

  send(content, images) {
    this.ask(this.conversation.messages.length, content, images);
  }

  ask(index, content, images) {
    fork(this.conversation, index, { role: "user", content, images });
    this.answer(index + 1);
  }

  answer(index) {
    const { conversation, context } = this;
    const stopper = new AbortController();
    const { messages } = conversation;
    const failed = messages[index]?.error && !messages[index].content && !messages[index].reasoning;
    if (failed && index === messages.length - 1) delete messages[index].error;
    else fork(conversation, index, { role: "assistant", content: "", reasoning: "" });
    conversation.updated = Date.now();
    this.#library.held.add(conversation);
    this.#library.save(conversation);
    const saver = setInterval(() => this.#library.save(conversation), SAVE_EVERY_MS);
    const tell = (name) => conversation === this.conversation && this.#fire(name);
    const onProgress = () => tell("progress");
    const writing = writeAnswer(conversation, { context, signal: stopper.signal, onProgress });
    const ended = writing.then(() => {
      clearInterval(saver);
      this.#running.delete(conversation);
      this.#library.save(conversation).then(() => this.#release(conversation));
      tell("change");
      tell("answer");
    });
    this.#running.set(conversation, { stopper, ended });
    tell("change");
  }

  /** Resolves once the answer has ended. */
  async stop(conversation = this.conversation) {
    const running = this.#running.get(conversation);
    running?.stopper.abort();
    await running?.ended;
  }

  switchBranch(index, place) {
    switchBranch(this.conversation, index, place);
    this.#library.save(this.conversation);
    this.#fire("change");
  }

  configure(settings) {
    this.conversation.settings = settings;
    if (this.conversation.messages.length) this.#library.save(this.conversation);
  }

  async delete(conversation) {
    await this.stop(conversation);
    await this.#library.delete(conversation);
    if (conversation === this.conversation) this.open();
  }

  #release(conversation) {
    if (!this.#running.has(conversation)) this.#library.held.delete(conversation);
  }

  #fire(name) {
    this.dispatchEvent(new Event(name));
  }
}
