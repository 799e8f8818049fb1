// The server's throughput and cache use, read once a second while the page is in view.

import { call, KeyError, UnreachableError } from "./api.js";
import { listModels, model, onModel } from "./models.js";
import { byId, percent, showError, shownError } from "./page.js";
import { settings } from "./settings.js";

const READING_TIME_MS = 3000;
const rates = Array(60).fill({ output: 0, prompt: 0 });
let previous = null;
let refusedKey = null;

/** Each metric's values, one for each loaded model. */
async function sample() {
  const text = await (await call("metrics?playground")).text();
  const values = {};
  for (const [, name, value] of text.matchAll(/^vllm:(\w+)\{.*\} (\S+)$/gm)) (values[name] ??= []).push(Number(value));
  const total = (name) => (values[name] ?? []).reduce((sum, value) => sum + value, 0);
  return { total, cache: Math.max(0, ...(values.kv_cache_usage_perc ?? [])), seconds: performance.now() / 1000 };
}

function show(now, before) {
  const rate = (name) => Math.max(0, now.total(name) - before.total(name)) / (now.seconds - before.seconds || 1);
  rates.shift();
  rates.push({ output: rate("generation_tokens_total"), prompt: rate("prompt_tokens_total") });
  byId("prompt-rate").textContent = rates.at(-1).prompt.toFixed(0);
  byId("requests").textContent = `${now.total("num_requests_running")} / ${now.total("num_requests_waiting")}`;
  byId("hits").textContent = percent(
    now.total("prefix_cache_hits_total") / (now.total("prefix_cache_queries_total") || 1),
  );
  byId("cache").textContent = percent(now.cache);
  byId("cache-bar").value = now.cache;
  showRates();
}

/** A model that generates nothing is measured by what it reads. */
function showRates() {
  const kind = model?.tasks.includes("generate") === false ? "prompt" : "output";
  byId("rate").textContent = rates.at(-1)[kind].toFixed(0);
  byId("rate-unit").textContent = `${kind} tokens/s`;
  const most = Math.max(1, ...rates.map((rate) => rate[kind]));
  const points = rates.map((rate, at) => `${at},${19.5 - (18.5 * rate[kind]) / most}`).join(" ");
  const [area, line] = byId("history").children;
  area.setAttribute("points", `0,20 ${points} 59,20`);
  line.setAttribute("points", points);
}

function showState(state) {
  byId("state").textContent = state;
  byId("side").classList.toggle("stale", state !== "Live");
}

async function look() {
  const key = settings.key.value;
  if (document.hidden || key === refusedKey) return;
  try {
    if (!previous) await listModels(); // the server may have restarted with others
    const now = await sample();
    show(now, previous ?? now);
    showState("Live");
    // A gap between two reads fails only a view's request. Its message stays long enough to be read.
    const isMended =
      shownError instanceof UnreachableError && (!previous || performance.now() - shownError.time > READING_TIME_MS);
    if (isMended || shownError instanceof KeyError) showError(null);
    [previous, refusedKey] = [now, null];
    dispatchEvent(new Event("reachable"));
  } catch (error) {
    previous = null;
    showState(error instanceof KeyError ? "Needs a key" : "Out of reach");
    if (error instanceof KeyError) refusedKey = key;
    if (error instanceof KeyError || !model) showError(error);
  }
}

export async function watch() {
  await look();
  setTimeout(watch, 1000);
}

onModel(showRates);
