// The popup with the alternatives to the token under the pointer or the cursor.
// A token is {text, logprob, alternatives: [{text, logprob}]}. Its logprob is missing where nothing predicts it, and is
// a logit if it has `isLogit`.

import { byId, element, percent, shaded } from "./page.js";

export const LEVELS = [
  [0.8, "80%+"],
  [0.4, "40%+"],
  [0.1, "10%+"],
  [0.01, "1%+"],
  [0, "under 1%"],
];
const popup = byId("alternatives");
const tokenOf = new WeakMap();
let current = null;

export const level = (logprob) => `level-${LEVELS.findIndex(([least]) => Math.exp(logprob) >= least)}`;

/** A token's text with its white space shown. A token may hold only some of a character's bytes. */
export function visible(text) {
  return (
    text
      .replace(/[^\S\n\t]/g, "␣")
      .replaceAll("\n", "↵")
      .replaceAll("\t", "⇥")
      .replace(/\ufffd+/g, "…") || "…"
  );
}

export function withAlternatives(node, token) {
  tokenOf.set(node, token);
  return node;
}

/** Lets the pointer and the arrow keys move over a container's tokens. Those of a table lie in rows of `columns`. */
export function browsable(container, label, columns = 0) {
  Object.assign(container, { tabIndex: 0, role: "group", ariaLabel: label });
  // Not pointerover, which also fires when the keys scroll another token under a resting pointer.
  container.onpointermove = container.onclick = ({ target }) => {
    if (target !== current && tokenOf.has(target)) select(target);
  };
  container.onpointerleave = ({ pointerType }) => pointerType === "mouse" && select(null);
  container.onblur = () => select(null);
  container.onkeydown = (event) => {
    const nodes = [...container.querySelectorAll("*")].filter((node) => tokenOf.has(node));
    const at = nodes.indexOf(current);
    const moved = (step) => (at < 0 ? nodes.at(step > 0 ? 0 : -1) : (nodes[at + step] ?? current));
    const targets = { ArrowRight: moved(1), ArrowLeft: moved(-1), Home: nodes[0], End: nodes.at(-1) };
    if (columns) Object.assign(targets, { ArrowDown: moved(columns), ArrowUp: moved(-columns) });
    if (!targets[event.key]) return;
    event.preventDefault();
    targets[event.key].scrollIntoView({ block: "nearest", inline: "nearest" });
    select(targets[event.key]);
  };
  return container;
}

export function select(node) {
  current?.classList.remove("current");
  current = node;
  popup.hidden = !node;
  if (!node) return;
  node.classList.add("current");
  const token = tokenOf.get(node);
  if (token.logprob === undefined) {
    popup.replaceChildren(
      element("p", "", token.positions ? "Embeddings have no token to score." : "Nothing predicts this token."),
    );
  } else {
    const isOwn = ({ text, logprob }) => logprob === token.logprob && text === token.text;
    const rows = [token, ...token.alternatives.filter((other) => !isOwn(other))].sort((a, b) => b.logprob - a.logprob);
    popup.replaceChildren(...rows.map((other) => row(other, token, rows[0])));
  }
  place();
}

function row(other, token, best) {
  const share = Math.exp(other.logprob - (token.isLogit ? best.logprob : 0));
  const value = token.isLogit ? `logit ${other.logprob.toFixed(2)}` : percent(share);
  const name = /^\ufffd*$/.test(other.text) ? "(part of a character)" : visible(other.text);
  const node = element(
    "div",
    `row ${token.isLogit ? "unscored" : level(other.logprob)}`,
    element("code", "", name),
    element("span", "", value),
  );
  node.classList.toggle("chosen", other === token);
  return shaded(node, share);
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
addEventListener("submit", () => select(null));
// Pointing moves no focus, so the key may come from anywhere. It closes the popup before it would stop a reply.
addEventListener(
  "keydown",
  (event) => {
    if (event.key !== "Escape" || !current) return;
    event.preventDefault();
    select(null);
  },
  true,
);
