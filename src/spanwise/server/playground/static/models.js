// The model picker, and what the chosen model can do.

import { json, UnreachableError } from "./api.js";
import { byId, showError } from "./page.js";
import { keep } from "./session.js";

const picker = byId("model");
const listeners = [];
let cards = [];
let isLoading = false;
let chosen = keep("model", () => chosen);

/** The chosen model's card from /v1/models, with `chats`, `labelCount` and `givesLogits`. Null until it is known. */
export let model = null;

/** Calls `listener` whenever `model` changes. */
export const onModel = (listener) => listeners.push(listener);

function announce(described, status = "") {
  model = described;
  byId("status").textContent = status;
  for (const listener of listeners) listener();
}

/** Asks the model what its card does not say. */
async function describe(card) {
  const ask = (path, body) =>
    json(path, { model: card.id, ...body }).catch((error) => {
      if (error.status === 400) return error;
      throw error;
    });
  const templated =
    card.tasks.includes("generate") && (await ask("tokenize", { messages: [{ role: "user", content: "a" }] }));
  const classified = card.tasks.includes("classify") && (await ask("classify", { input: "a" }));
  return {
    ...card,
    chats: Boolean(templated) && templated.field !== "chat_template",
    labelCount: classified.data?.[0].num_classes,
    givesLogits: card.logprobs_mode.endsWith("logits"),
  };
}

async function choose(card) {
  chosen = picker.value = picker.title = card.id;
  isLoading = true;
  announce(null, `Loading ${card.id}…`);
  try {
    const described = await describe(card);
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

/** The number of the model's layers: the largest that `hidden_layers` accepts, found by bisection. */
export async function layerCount(described, signal) {
  if (described.layerCount) return described.layerCount;
  let [accepted, refused] = [0, 256];
  while (refused - accepted > 1) {
    const layer = (accepted + refused) >> 1;
    const body = { model: described.id, prompt: [0], max_tokens: 0, hidden_states: "last", hidden_layers: [layer] };
    try {
      await json("v1/completions", body, signal);
      accepted = layer;
    } catch (error) {
      if (error.field !== "hidden_layers" || layer === 1) throw error;
      refused = layer;
    }
  }
  return (described.layerCount = accepted);
}

picker.onchange = () => {
  showError(null);
  choose(cards.find(({ id }) => id === picker.value));
};
// Adapters may come and go while the server runs.
picker.onfocus = refresh;
