// The settings form, read as fields of a request.

import { byId } from "./page.js";

const DEFAULT_ALTERNATIVES = 5;
export const settings = byId("settings").elements;

export const labelOf = (field) => field.labels[0].firstChild.textContent.trim();

/** The values of a form's number fields. An empty one is left out, so that the server's default applies. */
export function numbers(form) {
  const values = {};
  for (const input of form.querySelectorAll("input[type=number]")) {
    if (input.validity.badInput) throw new Error(`${labelOf(input)} is not a number.`);
    if (input.value === "") continue;
    if (!input.step && !Number.isSafeInteger(input.valueAsNumber))
      throw new Error(`${labelOf(input)} must be a whole number of at most 15 digits.`);
    values[input.name] = input.valueAsNumber;
  }
  return values;
}

export const systemMessages = (content = settings.system.value) => (content ? [{ role: "system", content }] : []);

export const defaultAlternatives = (model) => Math.min(DEFAULT_ALTERNATIVES, model.max_logprobs);

export function sampling(model) {
  const { alternatives = defaultAlternatives(model), ...fields } = numbers(byId("settings"));
  if (alternatives < 0 || alternatives > model.max_logprobs) {
    throw new Error(`Alternatives must be from 0 to ${model.max_logprobs} on this server.`);
  }
  const stop = settings.stop.value.split("\n").filter(Boolean);
  return { alternatives, fields: { model: model.id, ...fields, ...(stop.length && { stop }) } };
}

export function showSettings(shown) {
  byId("toggle-settings").setAttribute("aria-expanded", shown);
  document.body.classList.toggle("settings-shown", shown);
}

export function askForKey() {
  if (!settings.key.parentElement.hidden) return;
  settings.key.parentElement.hidden = false;
  showSettings(true);
  settings.key.focus();
}
