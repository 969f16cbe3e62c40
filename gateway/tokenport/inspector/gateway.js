// Calls to the gateway. Paths are relative, so that the page works behind a proxy's prefix too.

const STORED_KEY = "tokenport-key";
// How long a request that needs no engine may take before the gateway counts as not answering.
const PATIENCE = 5000;
// The gateway needs a moment to notice that a stopped request has left the key's last permit.
const CONCURRENCY_PAUSES = [100, 400, 1000];
const NO_ANSWER = "The gateway does not answer. Is it still running?";

/** A failed request. Its `status` is 0 if no reply came. */
export class GatewayError extends Error {
  constructor(message, details) {
    super(message);
    Object.assign(this, { status: 0 }, details);
  }
}

export const hasKey = () => sessionStorage.getItem(STORED_KEY) !== null;
export const storeKey = (key) => sessionStorage.setItem(STORED_KEY, key);

/** Send a `{path, body}` request, as a GET if it has no body. */
export async function call(request, options) {
  const response = await send(request, options);
  return response.json().catch(() => {
    throw new GatewayError("The connection broke, or the reply was not JSON.");
  });
}

/** GET what a healthy gateway gives at once, and give up on one that is frozen. */
export async function callPromptly(path, key) {
  const limit = new AbortController();
  const timer = setTimeout(() => limit.abort(), PATIENCE);
  try {
    return await call({ path }, { signal: limit.signal, key });
  } catch (error) {
    throw limit.signal.aborted ? new GatewayError(NO_ANSWER) : error;
  } finally {
    clearTimeout(timer);
  }
}

/** Yield a stream's chunks, and throw if the stream ends early. */
export async function* stream(request, options) {
  const reader = (await send(request, options)).body
    .pipeThrough(new TextDecoderStream())
    .getReader();
  let unread = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new GatewayError("The connection broke before the reply was whole.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw errorOf(chunk, 503, request);
      yield chunk;
    }
  }
}

async function send(request, options) {
  for (const pause of CONCURRENCY_PAUSES) {
    try {
      return await sendOnce(request, options);
    } catch (error) {
      if (error.status !== 429 || !error.message.includes("max_concurrency")) throw error;
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
  }
  return sendOnce(request, options);
}

async function sendOnce(request, { signal, key = sessionStorage.getItem(STORED_KEY) } = {}) {
  const { path, body } = request;
  const headers = key === null ? {} : { authorization: `Bearer ${key}` };
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { headers, signal, cache: "no-store", ...post }).catch(() => {
    throw new GatewayError(NO_ANSWER);
  });
  if (response.ok) return response;
  throw errorOf(await response.json().catch(() => ({})), response.status, request);
}

function errorOf({ error }, status, { body }) {
  const message = error?.message ?? `The gateway, or a proxy, answered with status ${status}.`;
  const { code, param } = error ?? {};
  return new GatewayError(message, { status, code, param, model: body?.model });
}
