// Keeps the page's state until its tab is closed, so that a reload or a link loses nothing.

const PREFIX = `spanwise:${new URL("..", import.meta.url).pathname}:`; // one proxy may front several servers
const IMAGE_LIFETIME_MS = 7 * 24 * 3600 * 1000;
const kept = new Map();

/**
 * Returns what was kept under `name`, and keeps it again whenever the page is left.
 * Each of `versions` gives the value, and the next is tried if that is too large for the browser's quota.
 */
export function keep(name, ...versions) {
  kept.set(PREFIX + name, versions);
  return JSON.parse(sessionStorage.getItem(PREFIX + name));
}

function save() {
  for (const [key, versions] of kept) {
    sessionStorage.removeItem(key);
    for (const version of versions) {
      try {
        sessionStorage.setItem(key, JSON.stringify(version()));
        break;
      } catch (error) {
        if (error.name !== "QuotaExceededError") throw error;
      }
    }
  }
}

addEventListener("pagehide", save);
document.addEventListener("visibilitychange", () => document.hidden && save());

export function keepFields(form) {
  const fields = [...form.querySelectorAll("textarea, select, input:not([type=file], [type=password])")];
  const property = (field) => (field.type === "checkbox" ? "checked" : "value");
  const values = keep(form.id, () => Object.fromEntries(fields.map((field) => [field.name, field[property(field)]])));
  for (const field of fields) field[property(field)] = values?.[field.name] ?? field[property(field)];
}

// One photograph can fill sessionStorage, so images lie in IndexedDB, under ids that begin with their time.

const finished = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function openDatabase() {
  const opening = indexedDB.open("spanwise");
  opening.onupgradeneeded = () => opening.result.createObjectStore("images");
  return finished(opening);
}

const database = openDatabase();

/** Gives undefined if the browser stores nothing. The chat then says which images it lost. */
async function withImages(act) {
  try {
    return await finished(act((await database).transaction("images", "readwrite").objectStore("images")));
  } catch {
    return undefined;
  }
}

export function keepImage(url) {
  const id = [Date.now(), Math.random()];
  withImages((store) => store.put(url, id));
  return id;
}

export const keptImage = (id) => withImages((store) => store.get(id));
export const forgetImage = (id) => withImages((store) => store.delete(id));

withImages((store) => store.delete(IDBKeyRange.upperBound([Date.now() - IMAGE_LIFETIME_MS])));
