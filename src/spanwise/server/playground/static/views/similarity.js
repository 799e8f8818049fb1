// The cosine of every two texts' embeddings.

import { json } from "../api.js";
import { model } from "../models.js";
import { byId, card, counted, element, grid, lines, shaded } from "../page.js";
import { onSubmit } from "../work.js";

const MAX_TEXTS = 200;
const form = byId("similarity-form");

const dot = (first, second) => first.reduce((sum, value, at) => sum + value * second[at], 0);

function normalised(vector) {
  const length = Math.sqrt(dot(vector, vector)) || 1;
  return vector.map((value) => value / length);
}

async function compare(results, signal) {
  const texts = lines(form.elements.text.value);
  if (texts.length < 2 || texts.length > MAX_TEXTS) {
    throw new Error(`Texts has ${counted(texts.length, "line")}. Write from 2 to ${MAX_TEXTS} texts, one on a line.`);
  }
  const { data } = await json("v1/embeddings", { model: model.id, input: texts }, signal);
  const vectors = data.map(({ embedding }) => normalised(embedding));
  const cosines = vectors.map((first) => vectors.map((second) => dot(first, second)));

  // Some models put every pair above 0.7, so the shades start at the least alike.
  const least = cosines.flat().reduce((low, cosine) => Math.min(low, cosine));
  const rows = texts.map((text, row) => {
    const cells = cosines[row].map((cosine, column) => {
      const cell = element("td", row === column ? "self" : "heat", cosine.toFixed(2));
      return row === column ? cell : shaded(cell, (cosine - least) / (1 - least || 1));
    });
    return [Object.assign(element("div", "", element("b", "", row + 1), text), { title: text }), ...cells];
  });
  const table = grid("cosines", ["", ...texts.map((_, at) => at + 1)], rows);
  results.append(card("Cosine similarity", `of embeddings with ${counted(vectors[0].length, "dimension")}`, table));
}

onSubmit(form, compare);
