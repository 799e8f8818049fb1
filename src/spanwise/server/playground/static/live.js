// The server's models, throughput and cache use, read once a second while the page is in view.

import { call, json, KeyError } from "./api.js";
import { byId, percent, showError } from "./page.js";
import { settings } from "./settings.js";

const rates = Array(60).fill(0);
let previous = null;
let refusedKey = null;

/** The models are listed again whenever the server was out of reach, since it may have restarted with others. */
async function listModels() {
  const chosen = settings.model.value;
  const options = (await json("v1/models")).data.map(({ id, max_model_len }) => {
    const option = new Option(id, id, false, id === chosen);
    option.dataset.context = max_model_len;
    return option;
  });
  settings.model.replaceChildren(...options);
}

async function sample() {
  const text = await (await call("metrics?playground")).text();
  const pairs = [...text.matchAll(/^vllm:(\w+)\{.*\} (\S+)$/gm)].map(([, name, value]) => [name, Number(value)]);
  return { ...Object.fromEntries(pairs), seconds: performance.now() / 1000 };
}

function show(now, before) {
  const rate = (name) => Math.max(0, now[name] - before[name]) / (now.seconds - before.seconds || 1);
  rates.shift();
  rates.push(rate("generation_tokens_total"));
  byId("output-rate").textContent = rates.at(-1).toFixed(0);
  byId("prompt-rate").textContent = rate("prompt_tokens_total").toFixed(0);
  byId("requests").textContent = `${now.num_requests_running} / ${now.num_requests_waiting}`;
  byId("hits").textContent = percent(now.prefix_cache_hits_total / (now.prefix_cache_queries_total || 1));
  byId("cache").textContent = percent(now.kv_cache_usage_perc);
  byId("cache-bar").value = now.kv_cache_usage_perc;

  const most = Math.max(1, ...rates);
  const points = rates.map((value, at) => `${at},${19.5 - (18.5 * value) / most}`).join(" ");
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
    if (!previous) await listModels();
    const now = await sample();
    show(now, previous ?? now);
    showState("Live");
    if (refusedKey !== null) showError(null);
    [previous, refusedKey] = [now, null];
  } catch (error) {
    previous = null;
    showState(error instanceof KeyError ? "Needs a key" : "Out of reach");
    if (error instanceof KeyError) {
      refusedKey = key;
      showError(error);
    }
  }
}

export async function watch() {
  await look();
  setTimeout(watch, 1000);
}
