// Calls to the front end. The key goes in a header, and nowhere else.

const STORED = "sdcp-key";

/** Reading storage throws in a browser that blocks site data. */
function storage() {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
}

let key = storage()?.getItem(STORED);

export const hasKey = () => Boolean(key);

export function setKey(value) {
  key = value;
  if (value) storage()?.setItem(STORED, value);
  else storage()?.removeItem(STORED);
}

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function call(path, options) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  if (options.body) headers["Content-Type"] = "application/json";
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `The server answered ${response.status}.`);
}

export async function data(path) {
  const response = await call(`dashboard/data/${path}`, { signal: AbortSignal.timeout(20_000) });
  return response.json();
}

/** Yield the chunks of a streamed answer, each with its event's id. Throw if the stream breaks off. */
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let ended = false;
  let eventId = null;
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") ended = true;
      else if (line.startsWith("id: ")) eventId = line.slice("id: ".length);
      else if (line.startsWith("data: ")) yield [JSON.parse(line.slice("data: ".length)), eventId];
    }
  }
  if (!ended) throw new Error("the stream was cut short");
}

/** Wait, and go on waiting while the tab is hidden, so that a hidden tab costs the cluster nothing. */
export async function pause(ms) {
  await new Promise((resolve) => setTimeout(resolve, ms));
  if (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
