// Every conversation, kept in step with the browser's store and with other tabs.
//
// It fires "change" when the list has changed, "replace" when another tab has changed or deleted a
// conversation, "copy" when one had to be saved under a new id, and "failure" when the store refuses.

import { newId } from "./conversation.js";
import * as database from "./database.js";

export class Library extends EventTarget {
  /** Those with changes that the store does not have. */
  unsaved = new Set();
  /** Those that are being answered or edited here, which no other tab may replace. */
  held = new Set();
  #all = new Map();
  #tabs = new BroadcastChannel(`hexinfer:${location.pathname}`);
  #queue = Promise.resolve();

  load() {
    this.#tabs.onmessage = ({ data: id }) => this.#inTurn(() => this.#refresh(id));
    return this.#inTurn(async () => {
      for (const each of await database.readAll()) this.#all.set(each.id, each);
    });
  }

  get(id) {
    return this.#all.get(id);
  }

  newestFirst() {
    return [...this.#all.values()].sort((a, b) => b.updated - a.updated);
  }

  /** Whatever failed to be stored earlier is tried again with it. */
  save(conversation) {
    this.#all.set(conversation.id, conversation);
    return this.#inTurn(() => {
      this.unsaved.add(conversation);
      return this.#flush();
    });
  }

  delete(conversation) {
    return this.#inTurn(async () => {
      if (conversation.revision) await database.erase(conversation.id);
      this.#all.delete(conversation.id);
      this.unsaved.delete(conversation);
      this.#tabs.postMessage(conversation.id);
      await this.#flush();
    });
  }

  async #flush() {
    for (const conversation of [...this.unsaved].reverse()) {
      while (!(await database.write(conversation))) await this.#makeCopy(conversation);
      this.unsaved.delete(conversation);
      this.#tabs.postMessage(conversation.id);
    }
  }

  async #makeCopy(conversation) {
    const { id } = conversation;
    Object.assign(conversation, { id: newId(), revision: 0, isCopy: true });
    this.#all.delete(id);
    this.#all.set(conversation.id, conversation);
    await this.#refresh(id);
    this.#fire("copy", conversation);
  }

  async #refresh(id) {
    const stored = await database.read(id);
    const own = this.#all.get(id);
    if (this.held.has(own) || this.unsaved.has(own) || own?.revision === stored?.revision) return;
    if (stored) this.#all.set(id, stored);
    else this.#all.delete(id);
    this.#fire("replace", id);
  }

  #inTurn(work) {
    this.#queue = this.#queue
      .then(work)
      .catch((error) => this.#fire("failure", error))
      .then(() => this.#fire("change"));
    return this.#queue;
  }

  #fire(name, detail) {
    this.dispatchEvent(new CustomEvent(name, { detail }));
  }
}
