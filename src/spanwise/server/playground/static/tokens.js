// Tokens coloured by their probability, and the alternatives to the one under the pointer or the cursor.
// A token is {text, logprob, alternatives: [{text, logprob}]}. Its logprob is missing where nothing predicts it.

import { json } from "./api.js";
import { byId, element, percent } from "./page.js";

const LEVELS = [[0.8, "80%+"], [0.4, "40%+"], [0.1, "10%+"], [0.01, "1%+"], [0, "under 1%"]];
const popup = byId("alternatives");
const tokenOf = new WeakMap();
let current = null;

const level = (logprob) => `level-${LEVELS.findIndex(([least]) => Math.exp(logprob) >= least)}`;
const visible = (text) => text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥") || "(part of a character)";

export class TokenView {
  constructor() {
    this.prompt = new Passage("Prompt");
    this.output = new Passage("Output");
    const keys = LEVELS.map(([, name], at) => element("span", `token level-${at}`, name));
    const legend = element("div", "legend", ...keys, element("span", "hint", "Point at a token, or use the arrow keys"));
    this.node = element("div", "token-view", this.prompt.node, this.output.node, legend);
  }
}

class Passage {
  #count = 0;
  #scored = 0;
  #sum = 0;

  constructor(name) {
    this.summary = element("span");
    this.text = element("div", `tokens ${name.toLowerCase()}`);
    Object.assign(this.text, { tabIndex: 0, role: "group", ariaLabel: `${name} tokens` });
    this.text.onpointerover = this.text.onclick = ({ target }) => tokenOf.has(target) && select(target);
    this.text.onpointerleave = ({ pointerType }) => pointerType === "mouse" && select(null);
    this.text.onblur = () => select(null);
    this.text.onkeydown = (event) => this.#move(event);
    this.node = element("div", "", element("h3", "", name, " ", this.summary), this.text);
    this.node.hidden = true;
  }

  add(tokens) {
    for (const token of tokens) {
      const scored = token.logprob !== undefined;
      const node = element("span", `token ${scored ? level(token.logprob) : "unscored"}`, token.text);
      node.classList.toggle("breaks", token.text.startsWith("\n"));
      tokenOf.set(node, token);
      this.text.append(node);
      this.#count += token.positions ?? 1;
      this.#scored += scored;
      this.#sum += token.logprob ?? 0;
    }
    const perplexity = this.#scored ? `, perplexity ${Number(Math.exp(-this.#sum / this.#scored).toPrecision(3))}` : "";
    this.summary.textContent = `${this.#count} token${this.#count === 1 ? "" : "s"}${perplexity}`;
    this.node.hidden = !this.#count;
  }

  #move(event) {
    const { firstChild: first, lastChild: last } = this.text;
    const here = this.text.contains(current) ? current : null;
    const targets = {
      ArrowRight: here ? (here.nextSibling ?? here) : first,
      ArrowLeft: here ? (here.previousSibling ?? here) : last,
      Home: first,
      End: last,
      ...(here && { Escape: null }),
    };
    if (!(event.key in targets)) return;
    event.preventDefault();
    targets[event.key]?.scrollIntoView({ block: "nearest" });
    select(targets[event.key]);
  }
}

export function select(node) {
  current?.classList.remove("current");
  current = node;
  popup.hidden = !node;
  if (!node) return;
  node.classList.add("current");
  const token = tokenOf.get(node);
  if (token.logprob === undefined) {
    popup.replaceChildren(element("p", "", token.positions ? "Embeddings have no token to score." : "Nothing predicts this token."));
  } else {
    const isOwn = ({ text, logprob }) => logprob === token.logprob && text === token.text;
    const rows = [token, ...token.alternatives.filter((other) => !isOwn(other))].sort((a, b) => b.logprob - a.logprob);
    popup.replaceChildren(...rows.map((other) => row(other, other === token)));
  }
  place();
}

function row({ text, logprob }, chosen) {
  const node = element("div", `row ${level(logprob)}`, element("code", "", visible(text)), element("span", "", percent(Math.exp(logprob))));
  node.classList.toggle("chosen", chosen);
  node.style.setProperty("--share", Math.exp(logprob));
  return node;
}

function place() {
  if (!current) return;
  const [box] = current.getClientRects();
  if (!box) return select(null);
  const fitsBelow = box.bottom + popup.offsetHeight + 16 < innerHeight;
  popup.style.left = `${Math.max(8, Math.min(box.left, innerWidth - popup.offsetWidth - 8))}px`;
  popup.style.top = `${fitsBelow ? box.bottom + 8 : Math.max(8, box.top - popup.offsetHeight - 8)}px`;
}

addEventListener("scroll", place, true);
addEventListener("resize", place);

/** The tokens of a reply's `prompt_token_ids` and `prompt_logprobs`. A run of embeddings counts as one. */
export async function promptTokens({ prompt_token_ids: ids, prompt_logprobs: entries }, signal) {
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
      tokens.push({ text: (await json("detokenize", { tokens: [id] }, signal)).prompt });
    }
  }
  return tokens;
}
