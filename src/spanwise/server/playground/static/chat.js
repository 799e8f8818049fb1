// The conversation.

import { events, json } from "./api.js";
import { byId, element, showError, stoppable } from "./page.js";
import { sampling, settings } from "./settings.js";
import { promptTokens, select, TokenView } from "./tokens.js";

const ROUTE = "v1/chat/completions";
const ENDINGS = { length: "reached the token limit", stopped: "stopped", failed: "failed" };
const [form, log, scroller] = ["composer", "messages", "scroller"].map(byId);
const { text, files, attach, clear, stop } = form.elements;
const run = stoppable(form);
let history = [];
let images = [];

class Reply {
  content = "";
  #tokens = [];
  #started = performance.now();
  #first;

  constructor(request) {
    this.request = request;
    this.thoughts = element("div", "text");
    this.reasoning = element("details", "", element("summary", "", "Reasoning"), this.thoughts);
    this.reasoning.hidden = true;
    this.text = element("div", "text answer");
    this.node = element("article", "assistant", this.reasoning, this.text);
    Object.assign(this.node, { ariaLabel: "Assistant", ariaBusy: true });
  }

  get isEmpty() {
    return !this.#tokens.length && !this.content && this.reasoning.hidden;
  }

  add({ delta, logprobs }) {
    const read = ({ token, logprob, top_logprobs = [] }) => ({ text: token, logprob, alternatives: top_logprobs.map(read) });
    this.#tokens.push(...(logprobs?.content ?? []).map(read));
    if (this.#tokens.length) this.#first ??= performance.now();
    if (delta.reasoning) {
      this.reasoning.hidden = false;
      this.thoughts.append(delta.reasoning);
    }
    if (delta.content) {
      this.content += delta.content;
      this.text.append(delta.content);
    }
  }

  end(reason) {
    const count = this.#tokens.length;
    const facts = [
      `${count} token${count === 1 ? "" : "s"}`,
      count > 1 && `${((1000 * (count - 1)) / Math.max(1, performance.now() - this.#first)).toFixed(0)} tokens/s`,
      count > 0 && `first after ${((this.#first - this.#started) / 1000).toFixed(2)} s`,
      ENDINGS[reason],
    ];
    const button = element("button", "quiet", "Probabilities");
    button.ariaExpanded = false;
    button.onclick = () => this.#toggleTokens(button);
    this.node.append(element("footer", "", button, element("span", "", facts.filter(Boolean).join(" · "))));
    this.node.ariaBusy = false;
  }

  /** The prompt is scored only now, so that chatting does not wait for it. */
  async #toggleTokens(button) {
    const shown = button.ariaExpanded !== "true";
    button.ariaExpanded = shown;
    if (this.view) return void (this.view.node.hidden = !shown);
    const view = (this.view = new TokenView());
    view.output.add(this.#tokens);
    this.node.append(view.node);
    const { model, messages, top_logprobs } = this.request;
    try {
      const body = { model, messages, max_tokens: 0, prompt_logprobs: top_logprobs, return_token_ids: true };
      view.prompt.add(await promptTokens(await json(ROUTE, body)));
      view.node.scrollIntoView({ block: "nearest" });
    } catch (error) {
      showError(error);
    }
  }
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

const picture = ({ url, name }) => Object.assign(element("img"), { src: url, alt: name });

async function send(signal) {
  const { fields, alternatives } = sampling();
  const [typed, attached, turns] = [text.value, images, history];
  const parts = attached.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: parts.length ? [...parts, { type: "text", text: typed }] : typed };
  const system = settings.system.value ? [{ role: "system", content: settings.system.value }] : [];
  const reply = new Reply({ ...fields, messages: [...system, ...turns, question], logprobs: true, top_logprobs: alternatives });
  const bubble = element("article", "user", ...attached.map(picture), element("div", "text", typed));
  bubble.ariaLabel = "You";
  log.append(bubble, reply.node);
  text.value = "";
  showImages([]);
  scroller.scrollTop = scroller.scrollHeight;

  let ending;
  try {
    for await (const { choices } of events(ROUTE, reply.request, signal)) {
      following(() => choices.forEach((choice) => reply.add(choice)));
      ending = choices[0]?.finish_reason ?? ending;
    }
  } finally {
    if (ending || !reply.isEmpty) {
      turns.push(question, { role: "assistant", content: reply.content });
      following(() => reply.end(ending ?? (signal.aborted ? "stopped" : "failed")));
    } else if (turns === history) {
      // Left in the conversation, a message that was refused would fail every later one.
      bubble.remove();
      reply.node.remove();
      text.value = [typed, text.value].filter(Boolean).join("\n");
      showImages([...attached, ...images]);
    }
  }
}

function showImages(shown) {
  images = shown;
  const buttons = images.map((image) => {
    const button = element("button", "", picture(image));
    Object.assign(button, { type: "button", title: `Remove ${image.name}`, ariaLabel: `Remove ${image.name}` });
    button.onclick = () => {
      showImages(images.filter((other) => other !== image));
      text.focus();
    };
    return button;
  });
  byId("attachments").replaceChildren(...buttons);
}

async function addImages(chosen) {
  for (const file of [...chosen]) {
    const reader = new FileReader();
    if (file.type.startsWith("image/")) {
      await new Promise((done) => {
        reader.onloadend = done;
        reader.readAsDataURL(file);
      });
    }
    if (reader.result) showImages([...images, { url: reader.result, name: file.name }]);
    else showError(new Error(`${file.name} cannot be read as an image.`));
  }
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (text.value.trim() || images.length) run(send);
};
text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
text.onpaste = (event) => {
  // Office programs copy a picture of the text along with the text.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  addImages(event.clipboardData.files);
};
attach.onclick = () => files.click();
files.onchange = () => addImages(files.files).then(() => (files.value = ""));
clear.onclick = () => {
  stop.click();
  history = [];
  log.replaceChildren();
  select(null);
  showError(null);
  text.focus();
};

for (const kind of ["dragover", "dragleave", "drop"]) {
  addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    form.classList.toggle("dropping", kind === "dragover");
    if (kind !== "drop") return;
    byId("chat-tab").click();
    addImages(event.dataTransfer.files);
  });
}
