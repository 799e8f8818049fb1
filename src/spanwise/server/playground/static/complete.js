// Continues or scores raw text.

import { events } from "./api.js";
import { byId, stoppable } from "./page.js";
import { sampling, settings } from "./settings.js";
import { promptTokens, select, TokenView } from "./tokens.js";

const DEFAULT_TOKENS = 64;
const form = byId("prompter");
const { text, score } = form.elements;
const run = stoppable(form);

function outputTokens({ tokens, token_logprobs, top_logprobs }) {
  return tokens.map((token, at) => ({
    text: token,
    logprob: token_logprobs[at],
    alternatives: Object.entries(top_logprobs[at]).map(([text, logprob]) => ({ text, logprob })),
  }));
}

async function complete(scoresOnly, signal) {
  const { fields, alternatives } = sampling();
  const context = Number(settings.model.selectedOptions[0]?.dataset.context) || DEFAULT_TOKENS;
  const max_tokens = scoresOnly ? 0 : (fields.max_tokens ?? Math.min(DEFAULT_TOKENS, context));
  const scores = { logprobs: alternatives, prompt_logprobs: alternatives, return_token_ids: true };
  const view = new TokenView();
  for await (const { choices } of events("v1/completions", { ...fields, ...scores, prompt: text.value, max_tokens }, signal)) {
    const [choice] = choices;
    if (choice.prompt_token_ids) {
      select(null);
      view.prompt.add(await promptTokens(choice, signal));
      byId("completion").replaceChildren(view.node);
    }
    if (choice.logprobs) view.output.add(outputTokens(choice.logprobs));
  }
}

form.onsubmit = (event) => {
  event.preventDefault();
  run((signal) => complete(event.submitter === score, signal));
};
text.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
};
