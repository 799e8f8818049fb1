// Continues or scores raw text.

import { events } from "../api.js";
import { model } from "../models.js";
import { byId, element } from "../page.js";
import { sampling } from "../settings.js";
import { legend, Passage, promptTokens } from "../tokens.js";
import { onSubmit, required } from "../work.js";

const DEFAULT_TOKENS = 64;
const form = byId("complete-form");
const { text, score } = form.elements;

function outputTokens({ tokens, token_logprobs, top_logprobs }, isLogit) {
  return tokens.map((token, at) => ({
    text: token,
    logprob: token_logprobs[at],
    isLogit,
    alternatives: Object.entries(top_logprobs[at]).map(([text, logprob]) => ({ text, logprob })),
  }));
}

function ending({ finish_reason, stop_reason }, isFull, limit) {
  if (typeof stop_reason === "string") return `It ended at the stop string ${JSON.stringify(stop_reason)}.`;
  if (finish_reason === "stop") return "The model ended the text.";
  if (finish_reason !== "length") return "The server ended it early.";
  return isFull
    ? "It ended because the model's context is full."
    : `It ended at the limit of ${limit} tokens. Raise Max tokens for more.`;
}

async function complete(results, signal, submitter) {
  const { id, givesLogits, max_model_len } = model;
  const { fields, alternatives } = sampling(model);
  const max_tokens = submitter === score ? 0 : (fields.max_tokens ?? Math.min(DEFAULT_TOKENS, max_model_len));
  const scores = { logprobs: alternatives, prompt_logprobs: alternatives, return_token_ids: true };
  const [prompt, output, why] = [new Passage("Prompt"), new Passage("Output"), element("p", "ending")];
  let length = 0;
  try {
    for await (const {
      choices: [choice],
    } of events("v1/completions", { ...fields, ...scores, prompt: text.value, max_tokens }, signal)) {
      if (choice?.prompt_token_ids) {
        prompt.add(await promptTokens(id, choice, signal));
        results.append(element("div", "card", prompt.node, output.node, why, legend()));
      }
      if (choice?.logprobs) output.add(outputTokens(choice.logprobs, givesLogits));
      length += (choice?.prompt_token_ids?.length ?? 0) + (choice?.token_ids?.length ?? 0);
      if (choice?.finish_reason && max_tokens) why.textContent = ending(choice, length >= max_model_len, max_tokens);
    }
  } catch (error) {
    if (error.field === "prompt") required(text); // only the server knows whether a BOS token makes it a prompt
    why.textContent = signal.aborted ? "You stopped it." : "It was cut short by an error.";
    throw error;
  }
}

onSubmit(form, complete, { subject: "The prompt" });
