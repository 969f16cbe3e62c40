// Calls to the gateway. Paths are relative, so that the page works behind a proxy's prefix too.

import { $ } from "./dom.js";

const STORED_KEY = "tokenport-key";
let asking = null;

export const hasKey = () => sessionStorage.getItem(STORED_KEY) !== null;

/** Ask the user for an API key, and resolve to whether one was given. */
export function askForKey(problem = "") {
  const dialog = $("#key-dialog");
  const input = dialog.querySelector("input");
  asking ??= new Promise((resolve) => {
    $("#key-problem").textContent = problem;
    dialog.returnValue = "";
    dialog.onclose = () => {
      const given = dialog.returnValue === "use";
      if (given) sessionStorage.setItem(STORED_KEY, input.value.trim());
      input.value = "";
      asking = null;
      resolve(given);
    };
    dialog.showModal();
  });
  return asking;
}

/** Send a `{path, body}` request, as a GET if it has no body. */
export async function call(request, options) {
  return (await send(request, options)).json();
}

/** Yield a stream's chunks, and throw if the stream ends early. */
export async function* stream(request, options) {
  const reader = (await send(request, options)).body
    .pipeThrough(new TextDecoderStream())
    .getReader();
  const broken = new Error("The connection broke before the reply was whole.");
  let unread = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw broken;
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function send({ path, body }, { signal, mayAsk = true } = {}) {
  while (true) {
    const headers = hasKey()
      ? { authorization: `Bearer ${sessionStorage.getItem(STORED_KEY)}` }
      : {};
    const post = body && { method: "POST", body: JSON.stringify(body) };
    const response = await fetch(path, { headers, signal, cache: "no-store", ...post }).catch(
      () => {
        throw new Error("The gateway does not answer. Is it still running?");
      },
    );
    if (response.ok) return response;
    const reply = await response.json().catch(() => ({}));
    const message =
      reply.error?.message ?? `The gateway, or a proxy, answered with status ${response.status}.`;
    if (response.status !== 401) throw new Error(message);
    $("#change-key").hidden = false;
    if (!(mayAsk && (await askForKey(hasKey() ? message : ""))))
      throw new Error("This gateway needs a valid API key.");
  }
}
