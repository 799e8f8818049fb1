// The settings form, read as fields of a request.

import { byId } from "./page.js";

export const settings = byId("settings").elements;

/** An empty field is left out, so that the checkpoint's own default applies. */
export function sampling() {
  const fields = { model: settings.model.value };
  for (const input of byId("settings").querySelectorAll("input[type=number]")) {
    if (input.validity.badInput) throw new Error(`${input.labels[0].textContent.trim()} is not a number.`);
    if (input.value !== "") fields[input.name] = input.valueAsNumber;
  }
  const stop = settings.stop.value.split("\n").filter(Boolean);
  if (stop.length) fields.stop = stop;
  const { alternatives = 0, ...rest } = fields;
  return { alternatives, fields: rest };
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
