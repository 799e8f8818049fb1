// Runs a view's requests, and tells what went wrong in the page's own words.

import { Refusal } from "./api.js";
import { onModel } from "./models.js";
import { showError } from "./page.js";
import { labelOf, settings } from "./settings.js";

const TEXT = { subject: "The text", tooLong: "Shorten it." };

/**
 * Rewrites a refusal, which names the API's fields, with the labels of the settings and of `form`.
 * `wording` has the `subject` that the view sends, the remedy for when that is `tooLong`, and the noun for an `item`.
 */
export function explained(error, form, wording = {}) {
  if (!(error instanceof Refusal)) return error;
  const { subject, tooLong, item = "Text" } = { ...TEXT, ...wording };
  const [, index, message] = error.message.match(/^(?:(?:Input|Document) (\d+): )?(.*)$/s);
  const culprit = index && `${item} ${Number(index) + 1}`;
  const context = message.match(/maximum context length is (\d+)/);
  if (context)
    return new Error(`${culprit ?? subject} does not fit the model's context of ${context[1]} tokens. ${tooLong}`);

  if (message.includes("--max-body-bytes")) {
    return new Error(
      `${subject} is larger than this server accepts. Send less, or start it with a larger --max-body-bytes.`,
    );
  }

  const names = new Map(["messages", "prompt", "input", "data"].map((field) => [field, subject]));
  names.set("hidden_layers", "Layer").set("attention_layers", "Layer").set("steering", "Steering");
  for (const field of [...settings, ...form.elements]) if (field.labels?.length) names.set(field.name, labelOf(field));
  // A name such as "stop" or "data" is also a plain word, and is the field only at the start.
  const renamed = message.replace(/^[a-z]+\b(?!_)|\b[a-z]+(?:_[a-z]+)+\b/g, (word) => names.get(word) ?? word);
  return new Error(culprit ? `${culprit}: ${renamed}` : renamed);
}

/**
 * Gives a function that runs `work(signal)` for a form, which shows Stop meanwhile.
 * Escape stops it too, and so do further work and a change of model.
 */
export function stoppable(form, wording) {
  const { stop } = form.elements;
  const submitters = [...form.querySelectorAll("button:not([type])")];
  let controller = null;

  function show(busy) {
    const hadFocus = [stop, ...submitters].includes(document.activeElement);
    form.ariaBusy = busy;
    stop.hidden = !busy;
    for (const button of submitters) button.hidden = busy;
    if (hadFocus) (form.querySelector("[autofocus]") ?? (busy ? stop : submitters[0])).focus();
  }

  // Stop and Send take each other's place, so the second half of a double click would undo the first.
  form.addEventListener(
    "click",
    (event) => {
      if (event.detail !== 2 || ![stop, ...submitters].includes(event.target)) return;
      event.preventDefault();
      event.stopPropagation();
    },
    true,
  );
  stop.onclick = () => controller?.abort();
  onModel(stop.onclick);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.defaultPrevented && form.offsetParent) stop.click();
  });

  return async (work) => {
    controller?.abort();
    const own = (controller = new AbortController());
    showError(null);
    show(true);
    try {
      await work(own.signal);
    } catch (error) {
      if (!own.signal.aborted) showError(explained(error, form, wording));
    } finally {
      if (controller === own) show(false);
    }
  };
}

/**
 * Wires a form whose results fill the element after it. `work(output, signal, submitter)` begins with an empty
 * `output`, so no result outlasts an error or a change of model.
 */
export function onSubmit(form, work, wording) {
  const run = stoppable(form, wording);
  const cleared = () => {
    const output = form.nextElementSibling.cloneNode();
    form.nextElementSibling.replaceWith(output); // work that was stopped still holds the old one
    return output;
  };
  onModel(cleared);
  form.onsubmit = (event) => {
    event.preventDefault();
    run((signal) => work(cleared(), signal, event.submitter));
  };
  form.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };
}

/** A field's text, which must not be empty. */
export function required(field) {
  if (!field.value.trim()) throw new Error(`${labelOf(field)} is empty. Write something there first.`);
  return field.value;
}
