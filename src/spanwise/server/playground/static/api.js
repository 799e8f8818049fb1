// Calls the server that served the page.

import { askForKey, settings } from "./settings.js";

const ROOT = new URL("..", import.meta.url);

export class KeyError extends Error {}

export class UnreachableError extends Error {
  message = "The server cannot be reached. Check that it is running.";
  time = performance.now();
}

/** An error that the server sent. `field` is the request's field that is at fault, if any. */
export class Refusal extends Error {
  constructor({ message, param, code }) {
    super(message);
    this.field = param;
    this.status = code;
  }
}

export async function call(path, body, signal) {
  const key = settings.key.value.trim();
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares those of UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(new URL(path, ROOT), options).catch(() => {
    throw new UnreachableError();
  });
  if (response.ok) return response;
  if (response.status === 401) {
    askForKey();
    throw new KeyError(
      key ? "The server refused this API key." : "This server needs an API key. Enter it in the settings.",
    );
  }
  const { error } = await response.json().catch(() => ({}));
  throw error?.message ? new Refusal(error) : new Error(`The server answered with status ${response.status}.`);
}

export const json = async (path, body, signal) => (await call(path, body, signal)).json();

export async function* events(path, body, signal) {
  const response = await call(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the reply ended.");
    const frames = (rest + value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      if (frame.startsWith(":")) continue; // a keep-alive
      const event = JSON.parse(frame.slice("data: ".length));
      if (event.error) throw new Refusal(event.error);
      yield event;
    }
  }
}
