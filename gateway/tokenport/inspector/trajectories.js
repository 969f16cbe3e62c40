// Shows a recorded session's trajectories. Tokens that are not in the loss are grey.

import { $, button, element, facts, setOptions } from "./dom.js";
import { call, callPromptly } from "./gateway.js";
import { totals } from "./numbers.js";
import { Strip } from "./strip.js";

const MOST_SUGGESTIONS = 200;

export async function suggestSessions() {
  const { data } = await callPromptly("sessions").catch(() => ({ data: [] }));
  const latest = data.slice(-MOST_SUGGESTIONS).reverse();
  setOptions($("#session-ids"), latest.map(({ id }) => [id, id]));
}

/** Show one trajectory and return its strip. The next gets a button, as each may be very long. */
export async function showTrajectory(request, { result, signal, say, extend }, offset) {
  say(`Fetching trajectory ${offset + 1}`);
  const path = `${request.path}?offset=${offset}&limit=2`;
  const [trajectory, next] = (await call({ path }, { signal })).data;
  if (!trajectory) {
    const what = offset ? "no more trajectories" : "recorded no call yet";
    throw new Error(`This session has ${what}.`);
  }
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
  const heading = element("h3", { class: "pinned" }, title);
  result.append(element("div", { class: "trajectory" }, heading, facts(about), strip.node));
  if (next) {
    const showNext = async (run) => {
      const node = await showTrajectory(request, run, offset + 1);
      // The button stays until now, so that a failed fetch can be tried again.
      if (more.contains(document.activeElement)) node.querySelector(".token").focus();
      more.remove();
    };
    const more = element("div", {}, button("Show the next trajectory", () => extend(showNext)));
    result.append(more);
  }
  return strip.node;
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
