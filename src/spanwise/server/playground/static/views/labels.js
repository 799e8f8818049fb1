// A classifier's labels for each text.

import { json } from "../api.js";
import { model } from "../models.js";
import { byId, element, lines, percent, shaded } from "../page.js";
import { onSubmit, required } from "../work.js";

const SHOWN_LABELS = 5;
const form = byId("labels-form");

const byScore = (probs) => [...probs.keys()].sort((a, b) => probs[b] - probs[a]);

async function classify(results, signal) {
  const texts = lines(required(form.elements.text));
  const { data } = await json("classify", { model: model.id, input: texts }, signal);
  // A regression head, or a reranker's, gives numbers that are no probabilities.
  const areShares = data.every(({ probs }) => probs.every((value) => value >= 0 && value <= 1));

  for (const [at, { probs }] of data.entries()) {
    const rows = byScore(probs)
      .slice(0, SHOWN_LABELS)
      .map((label) => {
        const bar = areShares ? shaded(element("span", "bar"), probs[label]) : element("span");
        const value = element("span", "value", areShares ? percent(probs[label]) : probs[label].toFixed(3));
        return element("li", "", element("span", "text", model.labels[label]), bar, value);
      });
    const more =
      probs.length > SHOWN_LABELS
        ? [element("p", "hint", `The likeliest ${SHOWN_LABELS} of ${probs.length} labels`)]
        : [];
    results.append(
      element("div", "card", element("div", "text", texts[at]), element("ul", "labels", ...rows), ...more),
    );
  }
}

onSubmit(form, classify);
