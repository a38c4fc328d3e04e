// The prompt box: an ordinary streamed request, with each token marked by its origin.

import { call, chunks, pause, Refusal } from "./client.js";
import { $, html, say } from "./dom.js";
import { follow } from "./session.js";
import { count, figure } from "./words.js";

const RETRY_MS = 1000;

let model = null;
let chat = true;
let running = null;

export function useModel(name, hasTemplate) {
  [model, chat] = [name, hasTemplate];
}

function request() {
  const prompt = $("#prompt").value;
  return JSON.stringify({
    model,
    ...(chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    max_tokens: $("#max-tokens").valueAsNumber,
    temperature: $("#temperature").valueAsNumber,
    stream: true,
    sdcp: { origins: true, speculate: $("#speculate").checked },
  });
}

function append(origins) {
  const output = $("#output");
  const atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 8;
  for (const { text, origin } of origins) {
    output.append(html("span", { class: `token ${origin}`, title: origin.replace("_", "-") }, text));
  }
  if (atEnd) output.scrollTop = output.scrollHeight;
}

/** Yield the chunks of the answer at `path`, resuming after the last one whenever the connection breaks. */
async function* resumed(response, path, signal) {
  let headers = {};
  for (;;) {
    try {
      response ??= await call(`${path}?stream=true`, { headers, signal });
      for await (const [chunk, eventId] of chunks(response)) {
        if (eventId) headers = { "Last-Event-ID": eventId };
        yield chunk;
      }
      return;
    } catch (error) {
      // A proxy answers with a 5xx for a front end that is down, and a busy front end with a 429.
      if (signal.aborted || (error instanceof Refusal && error.status < 429)) throw error;
    }
    response = null;
    say($("#outcome"), "The front end was lost. The answer goes on once one is back…", "warn");
    await pause(RETRY_MS);
  }
}

/** Stream one answer into the page, and return a line that reports how it went. */
async function stream(signal) {
  const asked = performance.now();
  const route = chat ? "v1/chat/completions" : "v1/completions";
  const response = await call(route, { method: "POST", body: request(), signal });
  const id = response.headers.get("X-Request-Id");
  const path = `${route}/${encodeURIComponent(id)}`;
  follow(id);
  // A hang-up only suspends an answer. With keepalive, this call outlives a page that is closing.
  signal.addEventListener("abort", () => call(`${path}/cancel`, { method: "POST", keepalive: true }).catch(() => {}));
  let [tokens, first, last, reachedLimit] = [0, null, null, false];
  for await (const chunk of resumed(response, path, signal)) {
    if (chunk.error) throw new Refusal(response.status, chunk.error.message);
    const { origins, finish_reason } = chunk.choices[0];
    reachedLimit ||= finish_reason === "length";
    if (!origins.length) continue;
    append(origins);
    tokens += origins.length;
    last = performance.now();
    first ??= { at: last, tokens };
    say($("#outcome"), "Streaming…");
  }
  const parts = [count(tokens, "token")];
  if (first) parts.push(`first after ${((first.at - asked) / 1000).toFixed(2)} s`);
  if (last > first?.at) parts.push(`then ${figure((1000 * (tokens - first.tokens)) / (last - first.at))} tokens/s`);
  return parts.join(", ") + (reachedLimit ? ". The answer was cut off at its token limit." : "");
}

$("#ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  running = new AbortController();
  const focus = document.activeElement;
  [$("#send").disabled, $("#stop").disabled] = [true, false];
  if (focus === $("#send")) $("#stop").focus();
  $("#output").replaceChildren();
  say($("#outcome"), "Waiting for the first token…");
  try {
    say($("#outcome"), await stream(running.signal));
  } catch (error) {
    if (running.signal.aborted) say($("#outcome"), "Stopped.");
    else say($("#outcome"), error instanceof Refusal ? error.message : "The connection to the front end broke.", "bad");
  }
  running = null;
  if (document.activeElement === $("#stop")) $("#prompt").focus();
  [$("#send").disabled, $("#stop").disabled] = [false, true];
});

export const stop = () => running?.abort();

$("#stop").addEventListener("click", stop);
addEventListener("pagehide", stop);

$("#prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#ask").requestSubmit();
});
