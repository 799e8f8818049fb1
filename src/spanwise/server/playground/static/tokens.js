// A prompt's and an output's tokens, coloured by their probability.

import { browsable, level, LEVELS, withAlternatives } from "./alternatives.js";
import { json } from "./api.js";
import { counted, element } from "./page.js";

const MAX_CHARACTER_BYTES = 4;

export class Passage {
  #count = 0;
  #scored = 0;
  #sum = 0;

  constructor(name) {
    this.summary = element("span");
    this.text = browsable(element("div", `tokens ${name.toLowerCase()}`), `${name} tokens`);
    this.node = element("div", "", element("h3", "", name, " ", this.summary), this.text);
    this.node.hidden = true;
  }

  add(tokens) {
    for (const token of tokens) {
      const scored = token.logprob !== undefined && !token.isLogit;
      const node = element("span", `token ${scored ? level(token.logprob) : "unscored"}`, token.text);
      node.classList.toggle("breaks", token.text.startsWith("\n"));
      this.text.append(withAlternatives(node, token));
      this.#count += token.positions ?? 1;
      this.#scored += scored;
      this.#sum += scored ? token.logprob : 0;
    }
    const perplexity = this.#scored ? `, perplexity ${Number(Math.exp(-this.#sum / this.#scored).toPrecision(3))}` : "";
    const logits = ", for which this server gives logits and no probabilities";
    if (tokens.length) this.note(counted(this.#count, "token") + (tokens[0].isLogit ? logits : perplexity));
  }

  note(text) {
    this.summary.textContent = text;
    this.node.hidden = false;
  }
}

export function legend() {
  const keys = LEVELS.map(([, name], at) => element("span", `token level-${at}`, name));
  return element("div", "legend", ...keys, element("span", "hint", "Point at a token, or use the arrow keys"));
}

/**
 * The tokens of a reply's `prompt_token_ids` and `prompt_logprobs`, which are logprobs in every `logprobs_mode`.
 * A run of embeddings counts as one.
 */
export async function promptTokens(model, { prompt_token_ids: ids, prompt_logprobs: entries }, signal) {
  const read = ({ decoded_token, logprob }, id) => ({ text: decoded_token ?? `[${id}]`, logprob });
  const tokens = [];
  for (const [at, id] of ids.entries()) {
    if (id === null) {
      if (ids[at - 1] !== null) tokens.push({ positions: 0 });
      const run = tokens.at(-1);
      run.text = `[image, ${++run.positions} positions]`;
    } else if (entries[at]) {
      const alternatives = Object.entries(entries[at]).map(([other, value]) => read(value, other));
      tokens.push({ ...read(entries[at][id], id), alternatives });
    } else {
      tokens.push({ text: await firstText(model, ids.slice(at, at + MAX_CHARACTER_BYTES), signal) });
    }
  }
  return tokens;
}

/** The text of the first of these tokens. As in `decoded_token`, a character goes with the token that ends it. */
async function firstText(model, ids, signal) {
  const decode = async (tokens) => (await json("detokenize", { model, tokens }, signal)).prompt;
  let text = await decode(ids.slice(0, 1));
  const together = text.endsWith("\ufffd") ? await decode(ids.filter((id) => id !== null)) : text;
  while (!together.startsWith(text)) text = text.slice(0, -1);
  return text;
}
