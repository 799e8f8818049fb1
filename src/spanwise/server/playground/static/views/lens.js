// The logit lens: what each layer would predict after each token.

import { browsable, level, visible, withAlternatives } from "../alternatives.js";
import { json } from "../api.js";
import { model } from "../models.js";
import { byId, card, counted, element, grid } from "../page.js";
import { readTensor } from "../tensors.js";
import { legend, promptTokens } from "../tokens.js";
import { onSubmit, required } from "../work.js";
import { attentionCard } from "./attention.js";

const MAX_TOKENS = 512;
const MAX_ROWS = 32; // each cell costs a vocabulary's worth of logits
const COLUMNS = 8;
const ALTERNATIVES = 5;
const form = byId("lens-form");
const { text, every } = form.elements;

/** The layers to show. They crowd towards the last, since that is where predictions form. */
function chosenLayers(count) {
  if (every.checked || count <= COLUMNS) return Array.from({ length: count }, (_, at) => at + 1);
  const depth = (at) => Math.round((count - COLUMNS) * (1 - (1 - at / COLUMNS) ** 2)) + at;
  return Array.from({ length: COLUMNS }, (_, at) => depth(at + 1));
}

/** The likeliest tokens of one position's logits, as {id, logprob}. */
function likeliest(logits) {
  const best = [];
  for (let id = 0; id < logits.length; id++) {
    if (best.length === ALTERNATIVES && logits[id] <= logits[best.at(-1)]) continue;
    best.push(id);
    best.sort((a, b) => logits[b] - logits[a]).splice(ALTERNATIVES);
  }
  const top = logits[best[0]];
  const normaliser = top + Math.log(logits.reduce((sum, logit) => sum + Math.exp(logit - top), 0));
  return best.map((id) => ({ id, logprob: logits[id] - normaliser }));
}

/** Gives a function from ids to each one's text. It decodes them in one request, with a mark between each two. */
async function tokenNamer(model, signal) {
  const decode = async (tokens) => (await json("detokenize", { model, tokens }, signal)).prompt;
  // The mark ends in a word, since byte tokens would merge with the bytes that follow them.
  const { tokens: mark } = await json("tokenize", { model, prompt: "{@) a", add_special_tokens: false }, signal);
  const start = (await decode(mark)).length; // a text's first token may lose its space
  const separator = (await decode([...mark, ...mark])).slice(start);
  return async (ids) => (await decode([...mark, ...ids.flatMap((id) => [id, ...mark])])).slice(start).split(separator);
}

async function look(results, signal) {
  const { id } = model;
  const count = model.num_layers;
  const { tokens: prompt } = await json("tokenize", { model: id, prompt: required(text) }, signal);
  if (prompt.length > MAX_TOKENS)
    throw new Error(`The text has ${prompt.length} tokens, and this view takes ${MAX_TOKENS}. Shorten it.`);
  const [layers, request] = [chosenLayers(count), { model: id, prompt, max_tokens: 0, encoding_format: "base64" }];
  const reads = { hidden_states: "all", hidden_layers: layers, prompt_logprobs: 0, return_token_ids: true };
  const [choice] = (await json("v1/completions", { ...request, ...reads }, signal)).choices;
  const names = (await promptTokens(id, choice, signal)).map((token) => visible(token.text)).slice(-MAX_ROWS);

  const cells = names.map(() => layers.map(() => element("td", "unscored")));
  const headings = ["Layer", ...layers.map((layer) => (layer === count ? "Output" : String(layer)))];
  const table = grid(
    "lens",
    headings,
    names.map((name, row) => [name, ...cells[row]]),
  );
  const which = prompt.length > MAX_ROWS ? `the last ${MAX_ROWS} of ${counted(prompt.length, "token")}` : "each token";
  results.append(
    card(
      "Logit lens",
      `what each layer would predict after ${which}`,
      browsable(table, "Logit lens", layers.length),
      legend(),
    ),
  );
  results.append(attentionCard(form, request, names, count));

  const namesOf = await tokenNamer(id, signal);
  for (const [column, rows] of readTensor(choice.hidden_states).entries()) {
    // The last layer's states have been through the final norm already.
    const body = {
      model: id,
      states: rows.slice(-MAX_ROWS).map((row) => [...row]),
      norm: layers[column] < count,
      encoding_format: "base64",
    };
    const guesses = readTensor((await json("unembed", body, signal)).logits).map(likeliest);
    const texts = await namesOf(guesses.flat().map((guess) => guess.id));
    for (const [row, own] of guesses.entries()) {
      const [best, ...alternatives] = own.map(({ logprob }) => ({ text: texts.shift(), logprob }));
      Object.assign(cells[row][column], { className: level(best.logprob), textContent: visible(best.text) });
      withAlternatives(cells[row][column], { ...best, alternatives });
    }
  }
  table.scrollLeft = table.scrollWidth; // a narrow screen shows the last layers
}

onSubmit(form, look);
