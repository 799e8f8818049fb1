// The model picker, and what the chosen model can do.

import { json, UnreachableError } from "./api.js";
import { byId, showError } from "./page.js";
import { keep } from "./session.js";

const picker = byId("model");
const listeners = [];
let cards = [];
let isLoading = false;
let chosen = keep("model", () => chosen);

/** The chosen model's card from /v1/models, with `chats` and `givesLogits`. Null until it is known. */
export let model = null;

/** Calls `listener` whenever `model` changes. */
export const onModel = (listener) => listeners.push(listener);

function announce(described, status = "") {
  model = described;
  byId("status").textContent = status;
  for (const listener of listeners) listener();
}

/** Whether a model chats depends on its tokenizer as well as its template, so the model is asked. */
async function chats({ id, tasks }) {
  if (!tasks.includes("generate")) return false;
  try {
    return Boolean(await json("tokenize", { model: id, messages: [{ role: "user", content: "a" }] }));
  } catch (error) {
    if (error.status !== 400) throw error;
    return error.field !== "chat_template";
  }
}

async function choose(card) {
  chosen = picker.value = picker.title = card.id;
  isLoading = true;
  announce(null, `Loading ${card.id}…`);
  try {
    const described = { ...card, chats: await chats(card), givesLogits: card.logprobs_mode.endsWith("logits") };
    if (chosen === card.id) announce(described);
  } catch (error) {
    if (chosen !== card.id) return;
    announce(null, `${card.id} is not available.`);
    showError(error);
    if (error instanceof UnreachableError) addEventListener("reachable", refresh, { once: true });
  } finally {
    if (chosen === card.id) isLoading = false;
  }
}

/** Fills the picker. The choice stands, unless the server has restarted without that model or with other options. */
export async function listModels() {
  const before = cards;
  cards = (await json("v1/models")).data;
  if (cards.map(({ id }) => id).join("\n") !== before.map(({ id }) => id).join("\n")) {
    picker.replaceChildren(
      ...cards.map(({ id, parent }) => new Option(parent ? `${id} (adapter of ${parent})` : id, id)),
    );
  }
  const card = cards.find(({ id }) => id === chosen) ?? cards.find(({ loaded }) => loaded) ?? cards[0];
  const traits = ({ root, tasks, max_model_len, max_logprobs, logprobs_mode }) =>
    String([root, tasks, max_model_len, max_logprobs, logprobs_mode]);
  picker.value = card.id;
  if (card.id !== chosen || (model ? traits(card) !== traits(model) : !isLoading)) choose(card);
}

const refresh = () => listModels().catch(showError);

picker.onchange = () => {
  showError(null);
  choose(cards.find(({ id }) => id === picker.value));
};
// Adapters may come and go while the server runs.
picker.onfocus = refresh;
