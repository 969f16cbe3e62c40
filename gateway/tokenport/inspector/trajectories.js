// Shows a recorded session's trajectories. Tokens that are not in the loss are grey.

import { $, button, element, facts, setOptions } from "./dom.js";
import { call } from "./gateway.js";
import { totals } from "./numbers.js";
import { Strip } from "./strip.js";

const MOST_SUGGESTIONS = 200;

export async function suggestSessions() {
  const { data } = await call({ path: "sessions" }, { mayAsk: false }).catch(() => ({ data: [] }));
  const latest = data.slice(-MOST_SUGGESTIONS).reverse();
  setOptions($("#session-ids"), latest.map(({ id }) => [id, id]));
}

/** Show one trajectory, with a button for the next, since each may have many thousand tokens. */
export async function showTrajectories(request, result, signal, offset = 0) {
  const path = `${request.path}?offset=${offset}&limit=2`;
  const [trajectory, next] = (await call({ path }, { signal })).data;
  if (!trajectory) throw new Error("This session has recorded no call yet.");
  const title = `Trajectory ${offset + 1}`;
  const strip = new Strip(title);
  strip.add(await tokensOf(trajectory, signal));
  const about = {
    "All tokens": trajectory.token_ids.length,
    Calls: new Set(trajectory.spans.map((span) => span.trace)).size,
    ...totals(strip.tokens),
    Finish: trajectory.finish_reason,
    Versions: trajectory.weight_versions.join(", "),
  };
  result.append(element("h3", {}, title), strip.node, facts(about));
  if (!next) return;
  const more = button("Show the next trajectory", () => {
    more.remove();
    showTrajectories(request, result, signal, offset + 1).catch((error) =>
      result.append(element("p", { role: "alert" }, error.message)),
    );
  });
  result.append(element("div", {}, more));
}

async function tokensOf({ token_ids, loss_mask, logprobs, spans, model }, signal) {
  const body = { model, tokens: token_ids, return_token_strs: true };
  const { token_strs } = await call({ path: "detokenize", body }, { signal });
  const tokens = token_ids.map((id, at) => ({
    id,
    spelling: token_strs[at],
    logprob: loss_mask[at] ? logprobs[at] : null,
    alternatives: [],
    whyUnscored: "It is not in the loss.",
  }));
  for (const span of spans) {
    const note = `Call ${span.trace + 1}, from ${span.model} at version ${span.weight_version}`;
    for (const token of tokens.slice(span.start, span.end)) token.note = note;
  }
  return tokens;
}
