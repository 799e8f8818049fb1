// One layer's attention map, under the logit lens.

import { json } from "../api.js";
import { card, element, grid, percent, shaded } from "../page.js";
import { mean, readTensor } from "../tensors.js";
import { explained } from "../work.js";

/** `weights` has a row for each of `names`, which are the prompt's last tokens, and a column for every position. */
function mapOf(weights, names) {
  const earlier = weights[0].length - names.length;
  const keys = earlier ? ["(earlier)", ...names] : names;
  const rows = names.map((name, row) => {
    const before = earlier ? [weights[row].slice(0, earlier).reduce((sum, weight) => sum + weight)] : [];
    const cells = [...before, ...weights[row].slice(earlier)].map((weight, column) => {
      if (column > row + before.length && !weight) return element("td");
      const cell = shaded(element("td", "heat", weight < 0.005 ? "" : (100 * weight).toFixed(0)), Math.sqrt(weight));
      cell.title = `${name} gives ${percent(weight)} to ${keys[column]}`;
      return cell;
    });
    return [name, ...cells];
  });
  return grid("attention", ["", ...keys.map((key) => element("span", "", key))], rows);
}

/** `request` is a body for /v1/completions that runs the prompt, and `count` the number of layers. */
export function attentionCard(form, request, names, count) {
  // Late layers look at words more than at neighbours. In hybrid models, every fourth layer is one that attends.
  const start = count < 8 ? count - 1 : 4 * Math.floor(count / 5) - 1;
  const layer = Object.assign(element("input"), {
    type: "range",
    min: 0,
    max: count - 1,
    value: start,
    ariaLabel: "Layer",
  });
  const [shownLayer, map] = [element("output", "", layer.value), element("div", "map")];
  const head = Object.assign(element("select", "", new Option("Mean of all", "")), { ariaLabel: "Head" });
  let heads = null;
  let controller;

  function draw() {
    if (!heads) return;
    const weights = head.value ? heads[head.value] : names.map((_, row) => mean(heads.map((rows) => rows[row])));
    map.replaceChildren(mapOf(weights, names));
  }

  async function load() {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    map.ariaBusy = true;
    try {
      const body = { ...request, attention_layers: [layer.valueAsNumber], attention_last: names.length };
      [heads] = readTensor((await json("v1/completions", body, signal)).choices[0].attentions);
      while (head.length <= heads.length) head.add(new Option(head.length - 1));
      draw();
    } catch (error) {
      if (signal.aborted) return;
      heads = null;
      map.replaceChildren(element("p", "ending", explained(error, form).message));
    }
    map.ariaBusy = false;
  }

  layer.oninput = () => (shownLayer.value = layer.value);
  layer.onchange = load;
  head.onchange = draw;
  load();
  const controls = element(
    "div",
    "controls",
    element("label", "slider", "Layer", layer, shownLayer),
    element("label", "", "Head", head),
  );
  return card("Attention", "the per cent that each row's token gives to each column's", controls, map);
}
