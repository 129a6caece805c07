// The conversations in IndexedDB, which has room for images and lets tabs take turns.

const NAME = `hexinfer:${location.pathname}`;
const VERSION = 1;
const STORE = "conversations";
let opened;

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(NAME, VERSION);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "id" });
    request.onerror = () => reject(request.error);
    request.onsuccess = () => {
      const database = request.result;
      database.onclose = database.onversionchange = () => {
        database.close();
        opened = null;
      };
      resolve(database);
    };
  });
}

/** Resolves once it has committed: a full disk shows only then. `work` returns a request. */
async function transact(mode, work) {
  const database = await (opened ??= open()).catch((error) => {
    opened = null;
    throw error;
  });
  return new Promise((resolve, reject) => {
    const transaction = database.transaction(STORE, mode);
    const request = work(transaction.objectStore(STORE));
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const readAll = () => transact("readonly", (store) => store.getAll());
export const read = (id) => transact("readonly", (store) => store.get(id));
export const erase = (id) => transact("readwrite", (store) => store.delete(id));

/** Stores the next revision. Returns false, and stores nothing, if another tab has done so first. */
export async function write(conversation) {
  const isBase = (stored) => !stored || stored.revision === conversation.revision;
  const found = await transact("readwrite", (store) => {
    const request = store.get(conversation.id);
    request.onsuccess = () => {
      if (isBase(request.result)) store.put({ ...conversation, revision: conversation.revision + 1 });
    };
    return request;
  });
  if (!isBase(found)) return false;
  conversation.revision += 1;
  return true;
}
