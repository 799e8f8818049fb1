// Marks a token classifier's entities in the text.

import { json } from "../api.js";
import { model } from "../models.js";
import { byId, card, element, percent } from "../page.js";
import { onSubmit, required } from "../work.js";

const HUES = [185, 35, 275, 120, 345, 220, 60, 310];
const form = byId("entities-form");

function tinted(node, kind, kinds) {
  node.style.setProperty("--hue", HUES[kinds.indexOf(kind) % HUES.length]);
  return node;
}

async function find(results, signal) {
  const input = required(form.elements.text);
  const body = {
    model: model.id,
    input,
    task: "token_classify",
    aggregation_strategy: form.elements.aggregation_strategy.value,
  };
  const [{ entities }] = (await json("pooling", body, signal)).data;
  const characters = [...input]; // the server counts code points, where a JavaScript string counts UTF-16 units
  const between = (start, end) => characters.slice(start, end).join("");
  const kinds = [...new Set(entities.map((entity) => entity.entity_group))];

  const marked = element("div", "text marked");
  let done = 0;
  for (const { entity_group: kind, score, start, end } of entities) {
    // Two tokens may each hold a part of one character.
    if (end <= done) continue;
    const mark = tinted(element("mark", "", between(Math.max(start, done), end)), kind, kinds);
    mark.dataset.kind = kind;
    mark.title = `${kind}, ${percent(score)}`;
    marked.append(between(done, start), mark);
    done = end;
  }
  marked.append(between(done));

  const rows = entities.map(({ entity_group: kind, score, start, end }) =>
    element(
      "li",
      "",
      element("span", "text", between(start, end)),
      tinted(element("span", "kind", kind), kind, kinds),
      element("span", "value", percent(score)),
    ),
  );
  results.append(card("Entities", `${entities.length || "none"} found`, marked, element("ul", "found", ...rows)));
}

onSubmit(form, find);
