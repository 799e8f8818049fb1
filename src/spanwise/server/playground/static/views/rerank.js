// Ranks documents by how well each answers a query.

import { json } from "../api.js";
import { model } from "../models.js";
import { byId, card, element, lines, shaded } from "../page.js";
import { onSubmit, required } from "../work.js";

const form = byId("rerank-form");
const { query, documents } = form.elements;

async function rank(results, signal) {
  const body = {
    model: model.id,
    query: required(query),
    documents: lines(required(documents)),
    return_documents: false,
  };
  const ranked = (await json("rerank", body, signal)).results;
  // A score may be a probability, a cosine, a logit or a distance, so the bars span whatever came.
  const scores = ranked.map((result) => result.relevance_score);
  const [low, high] = [Math.min(0, ...scores), Math.max(...scores)];
  const items = ranked.map(({ index, relevance_score: score }) => {
    const bar = shaded(element("span", "bar"), (score - low) / (high - low || 1));
    const value = element(
      "span",
      "value",
      Math.abs(score) < 0.001 && score ? score.toExponential(1) : score.toFixed(3),
    );
    return element("li", "", element("span", "text", body.documents[index]), bar, value);
  });
  const how = model.tasks.includes("classify")
    ? "the model reads the query with each document"
    : "by the similarity of embeddings";
  results.append(card("Best first", how, element("ol", "ranking", ...items)));
}

onSubmit(form, rank, { subject: "The query or a document", item: "Document" });
