// Addresses, and asking the server.

import { failure, fill, h, refill } from "./dom.js";

const LINES = "application/x-ndjson";
// The buffers that have answered. One of them that is then unknown was deleted, and not mistyped.
const seen = new Set();

// The token is kept for other tabs and taken out of the address, so that a link can be passed on without it.
const token = new URLSearchParams(location.search).get("token");
if (token) {
  localStorage.setItem("token", token);
  history.replaceState(null, "", `/${location.hash}`);
}

function address(steps, parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  const path = steps.map((step) => `/${encodeURIComponent(step)}`).join("");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** The address of a page. Everything that the page shows is in it, so it can be bookmarked. */
export const link = (steps, parameters = {}) => `#${address(steps, parameters)}`;

/** The answer of a route. While the server scans the buffer for it, `scanning` is told the share that is done. */
export async function get(steps, parameters, signal, scanning) {
  let status, answer;
  try {
    const headers = { Accept: scanning ? LINES : "application/json" };
    if (localStorage.token) headers.Authorization = `Bearer ${encodeURIComponent(localStorage.token)}`;
    const response = await fetch(`/api/buffers${address(steps, parameters)}`, { signal, headers });
    status = response.status;
    if (response.headers.get("Content-Type") === LINES)
      ({ status, answer } = await follow(response, scanning));
    else answer = await response.json().catch(() => ({ message: response.statusText }));
  } catch {
    throw new Error("The viewer does not answer. Is rollq ui still running?");
  }
  signal.throwIfAborted();
  if (status === 200) {
    seen.add(steps[0]);
    return answer;
  }
  const deleted = answer.code === "unknown_buffer" && seen.has(steps[0]);
  const message = deleted ? `The buffer ${steps[0]} has been deleted.` : answer.message;
  throw Object.assign(new Error(message), { refused: status < 500 });
}

/** Pass on the lines of progress, and return the last line. */
async function follow(response, scanning) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines.map((text) => JSON.parse(text))) {
      if ("answer" in line) return line;
      scanning(line.scanned);
    }
  }
  throw new Error("The answer was cut short");
}

export const scanningText = (share) => `scanning, ${Math.floor(100 * share)}%`;

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Ask until there is an answer. Meanwhile `element` says why there is none. Gives nothing once aborted. */
export async function insist(element, signal, ask) {
  while (!signal.aborted) {
    try {
      return await ask();
    } catch (error) {
      if (signal.aborted) break;
      element.removeAttribute("aria-busy");
      refill(element, failure(error));
    }
    do await sleep(1000);
    while (document.hidden);
  }
}

/** Fill an element with what `render` makes of the answer. The old content stays until then, dimmed. */
export async function load(element, signal, ask, render) {
  element.setAttribute("aria-busy", "true");
  const answer = await insist(element, signal, ask);
  if (signal.aborted) return;
  element.removeAttribute("aria-busy");
  fill(element, render(answer));
}

/** Run `step` now and then again. Returns an element that shows its failures; off the page, it pauses. */
export function poll(milliseconds, signal, step) {
  const trouble = h("div.trouble");
  (async () => {
    while (!signal.aborted) {
      let pause = milliseconds;
      const start = performance.now();
      try {
        await step();
        refill(trouble);
        // A slow question is asked less often, so that an open tab never keeps a worker busy.
        pause = Math.max(pause, 5 * (performance.now() - start));
      } catch (error) {
        const message = error.refused ? error.message : `Still trying: ${error.message}`;
        if (!signal.aborted) refill(trouble, failure({ message }));
      }
      await sleep(Math.min(pause, 30 * milliseconds));
      while (!signal.aborted && (document.hidden || !trouble.isConnected)) await sleep(200);
    }
  })();
  return trouble;
}
