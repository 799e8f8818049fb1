// Steering: makes a vector from contrasting texts, and answers with and without it.

import { events, json } from "../api.js";
import { showMarkdown } from "../markdown.js";
import { model } from "../models.js";
import { byId, card, element, lines } from "../page.js";
import { numbers, sampling, systemMessages } from "../settings.js";
import { mean, readTensor } from "../tensors.js";
import { onSubmit, required } from "../work.js";

const DEFAULT_TOKENS = 64;
const form = byId("steer-form");
const { text, towards, away, layer, strength, shown } = form.elements;
const seed = Math.floor(Math.random() * 2 ** 31); // both answers draw alike, so only the vector tells them apart

const signed = (value) => `${value > 0 ? "+" : ""}${value.toFixed(1)}`;
const showStrength = () => (shown.value = signed(strength.valueAsNumber));

function defaultLayer() {
  const count = model.num_layers;
  Object.assign(layer, { max: count, placeholder: count >> 1 });
  return count >> 1;
}

async function meanState(field, at, signal) {
  const reads = { hidden_states: "all", hidden_layers: [at], encoding_format: "base64" };
  const body = { model: model.id, prompt: lines(required(field)), max_tokens: 0, ...reads };
  const states = (await json("v1/completions", body, signal)).choices.map(
    (choice) => readTensor(choice.hidden_states)[0],
  );
  // The first position is left out: as the attention sink, it is far larger than the rest.
  if (states.some((rows) => rows.length < 2))
    throw new Error("A line is only one token long. Write a few words on each.");
  return mean(states.map((rows) => mean(rows.slice(1))));
}

async function answer(node, prompt, fields, signal) {
  const messages = [...systemMessages(), { role: "user", content: prompt }];
  const [route, input] = model.chats ? ["v1/chat/completions", { messages }] : ["v1/completions", { prompt }];
  let said = model.chats ? "" : prompt;
  for await (const {
    choices: [choice],
  } of events(route, { ...fields, ...input }, signal)) {
    said += choice?.text ?? (choice?.delta.reasoning ?? "") + (choice?.delta.content ?? "");
    showMarkdown(node, choice?.finish_reason === "length" ? `${said.trimEnd()}…` : said);
  }
}

async function steer(results, signal) {
  const [prompt, scale] = [required(text), strength.valueAsNumber];
  const fields = { seed, max_tokens: DEFAULT_TOKENS, ...sampling(model).fields };
  const [plain, steered] = [element("div", "markdown plain"), element("div", "markdown steered")];
  const at = numbers(form).layer ?? defaultLayer();
  const [wanted, unwanted] = await Promise.all([meanState(towards, at, signal), meanState(away, at, signal)]);
  const steering = [{ vector: wanted.map((value, index) => value - unwanted[index]), layer: at, scale }];
  results.append(
    element("div", "pair", card("Steered", `by ${signed(scale)} at layer ${at}`, steered), card("Plain", "", plain)),
  );
  await Promise.all([answer(steered, prompt, { ...fields, steering }, signal), answer(plain, prompt, fields, signal)]);
}

onSubmit(form, steer, { subject: "A text" });
strength.oninput = showStrength;
strength.onchange = () => form.requestSubmit();
byId("steer").addEventListener("show", () => {
  showStrength();
  if (model) defaultLayer();
});
