// The conversation. A turn is plain data: the user's {system, text, images}, and the reply's
// {model, alternatives, reasoning, content, tokens, facts}.

import { select } from "../alternatives.js";
import { events } from "../api.js";
import { onFiles, readImage } from "../files.js";
import { model, onModel } from "../models.js";
import { button, byId, counted, element, picture, showError } from "../page.js";
import { forgetImage, keep, keepImage, keptImage } from "../session.js";
import { sampling, settings, systemMessages } from "../settings.js";
import { stoppable } from "../work.js";
import { Reply } from "./reply.js";

const ENDINGS = {
  length: "reached the token limit",
  full: "the context is full: press New chat",
  stopped: "stopped",
  failed: "failed",
};
const [form, log, scroller] = ["composer", "messages", "scroller"].map(byId);
const { text, browse, clear, stop } = form.elements;
const run = stoppable(form, {
  subject: "The conversation",
  tooLong: "Press New chat to start again, or shorten the message.",
});
let turns = [];
let attached = [];

const sees = () => model.inputs.includes("image");
const imagesOf = (some) => some.flatMap(({ images }) => images).filter(({ url }) => url);

function question(turn) {
  const parts = imagesOf([turn]).map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text: turn.text }] : turn.text };
}

/** Adds a turn to the conversation and to the page. */
function addTurn(turn) {
  const earlier = turns.flatMap((other) => [question(other), { role: "assistant", content: other.content }]);
  turns.push(turn);
  const reply = new Reply(turn, [...systemMessages(turn.system), ...earlier, question(turn)], imagesOf(turns).at(-1));
  const shown = (image) =>
    image.url ? picture(image) : element("p", "hint", `The browser no longer has ${image.name}.`);
  const bubble = element("article", "user", ...turn.images.map(shown), element("div", "text", turn.text));
  bubble.ariaLabel = "You";
  log.append(bubble, reply.node);
  return { bubble, reply };
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function absorb(turn, { delta, logprobs }, isLogit) {
  const read = ({ token, logprob }) => ({ text: token, logprob });
  for (const entry of logprobs?.content ?? [])
    turn.tokens.push({ ...read(entry), isLogit, alternatives: entry.top_logprobs.map(read) });
  turn.reasoning += delta.reasoning ?? "";
  turn.content += delta.content ?? "";
}

function factsOf(turn, started, first, ending) {
  const count = turn.tokens.length;
  const facts = [
    turns.some((other) => other.model !== turn.model) && turn.model,
    counted(count, "token"),
    count > 1 && `${((1000 * (count - 1)) / Math.max(1, performance.now() - first)).toFixed(0)} tokens/s`,
    count > 0 && `first after ${((first - started) / 1000).toFixed(2)} s`,
    ENDINGS[ending],
  ];
  return facts.filter(Boolean).join(" · ");
}

const isAnswered = ({ tokens, content, reasoning, facts }) => Boolean(tokens.length || content || reasoning || facts);

async function send(signal) {
  const { id, givesLogits, max_model_len } = model;
  const { fields, alternatives } = sampling(model);
  if (!sees() && (attached.length || imagesOf(turns).length)) {
    throw new Error(
      `${id} takes no images. ${attached.length ? "Remove them" : "Press New chat"}, or choose another model.`,
    );
  }
  const asked = { system: settings.system.value, text: text.value, images: attached };
  const turn = { ...asked, model: id, alternatives, reasoning: "", content: "", tokens: [] };
  const { bubble, reply } = addTurn(turn);
  text.value = "";
  attach([]);
  scroller.scrollTop = scroller.scrollHeight;

  const scores = { logprobs: true, top_logprobs: alternatives, stream_options: { include_usage: true } };
  const started = performance.now();
  let ending, first, frame;
  try {
    for await (const {
      choices: [choice],
      usage,
    } of events("v1/chat/completions", { ...fields, ...scores, messages: reply.messages }, signal)) {
      if (choice) absorb(turn, choice, givesLogits);
      if (turn.tokens.length) first ??= performance.now();
      ending = choice?.finish_reason ?? ending;
      if (ending === "length" && usage?.total_tokens >= max_model_len) ending = "full";
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => following(() => reply.update()));
    }
  } finally {
    if (ending || isAnswered(turn)) {
      turn.facts = factsOf(turn, started, first, ending ?? (signal.aborted ? "stopped" : "failed"));
      following(() => reply.end());
    } else if (turns.at(-1) === turn) {
      // Left in the conversation, a message that was refused would fail every later one.
      turns.pop();
      bubble.remove();
      reply.node.remove();
      text.value = [turn.text, text.value].filter(Boolean).join("\n");
      attach([...turn.images, ...attached]);
    }
  }
}

function attach(images) {
  attached = images;
  const buttons = images.map((image) => {
    const node = button("", picture(image), () => {
      attach(attached.filter((other) => other !== image));
      forgetImage(image.id);
      text.focus();
    });
    node.title = node.ariaLabel = `Remove ${image.name}`;
    return node;
  });
  byId("attachments").replaceChildren(...buttons);
}

function saved(hasTokens) {
  const bare = (images) => images.map(({ id, name }) => ({ id, name }));
  const bareTurn = (turn) => ({ ...turn, images: bare(turn.images), tokens: hasTokens ? turn.tokens : [] });
  return { turns: turns.map(bareTurn), attached: bare(attached) };
}

async function restore(state) {
  for (const image of [...state.turns.flatMap(({ images }) => images), ...state.attached])
    image.url = await keptImage(image.id);
  for (const turn of state.turns) addTurn({ facts: ENDINGS.stopped, ...turn }).reply.end();
  attach(state.attached.filter(({ url }) => url));
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (stop.hidden && (text.value.trim() || attached.length)) run(send);
};
text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
clear.onclick = () => {
  stop.click();
  for (const { id } of imagesOf(turns)) forgetImage(id);
  turns = [];
  log.replaceChildren();
  select(null);
  showError(null);
  text.focus();
};
onFiles(form, async (files) => {
  if (!sees()) throw new Error(`${model.id} takes no images or other files. Paste text instead.`);
  for (const file of files) {
    await readImage(file).then((image) => attach([...attached, { ...image, id: keepImage(image.url) }]), showError);
  }
});
onModel(() => (browse.hidden = byId("welcome-images").hidden = !model || !sees()));
addEventListener("beforeunload", () => stop.click()); // or the reply would be kept as one that failed
byId("chat").addEventListener("show", () => (scroller.scrollTop = scroller.scrollHeight));

// Probabilities take far more room than text, so a very long chat is kept without them.
let restoring = keep(
  "chat",
  () => restoring ?? saved(true),
  () => saved(false),
);
if (restoring) await restore(structuredClone(restoring));
restoring = null;
