// The view of each tab. Each runs its requests, fills `result`, and throws errors for the user.

import { button, element, facts } from "./dom.js";
import { call, stream } from "./gateway.js";
import { addMessage } from "./messages.js";
import { figure, totals } from "./numbers.js";
import { Plot } from "./plot.js";
import { Strip } from "./strip.js";
import { ofChat, ofCompletion, ofScores } from "./tokens.js";
import { showTrajectories } from "./trajectories.js";

export const VIEWS = {
  async complete([request], result, signal) {
    await generate(request, result, signal, ofCompletion);
  },

  async chat([request], result, signal) {
    if (!request.body.messages.length) throw new Error("Add a message first.");
    const content = await generate(request, result, signal, ofChat);
    const keep = button("Add the reply to the chat", () => {
      addMessage("assistant", content);
      addMessage("user").focus();
      keep.remove();
    });
    result.append(element("div", {}, keep));
  },

  async score([request], result, signal) {
    const [scores] = (await call(request, { signal })).data;
    const strip = new Strip("Scored tokens");
    strip.add(ofScores(scores));
    result.append(strip.node, facts({ ...totals(strip.tokens), ...origin(scores) }));
  },

  async compare(requests, result, signal) {
    if (requests[0].body.model === requests[1].body.model) {
      throw new Error(
        "Choose two different replicas. A model gets more of them in the gateway's config file.",
      );
    }
    const sides = (await Promise.all(requests.map((each) => call(each, { signal })))).map(
      (reply) => reply.data[0],
    );
    if (String(sides[0].token_ids) !== String(sides[1].token_ids)) {
      throw new Error("The model's tokenizer changed between the two requests. Run them again.");
    }
    if (sides[0].token_ids.length < 2)
      throw new Error("A text's first token has no logprob, so give a longer one.");
    showSideBySide(sides, result);
  },

  session: ([request], result, signal) => showTrajectories(request, result, signal),
};

/** Stream a reply into `result`, and return its text. */
async function generate(request, result, signal, readTokens) {
  const { prompt, logprobs_mode: mode } = request.body;
  const strip = new Strip("Sampled tokens", prompt);
  let text = "";
  let last = {};
  for await (const chunk of stream(request, { signal })) {
    if (!strip.node.isConnected) result.append(strip.node);
    [last] = chunk.choices;
    const more = last.text ?? last.delta.content ?? "";
    text += more;
    if (last.logprobs) strip.add(readTokens(last));
    else if (!mode) strip.node.append(more);
  }
  const about = { Logprobs: mode ?? "none on this engine", Finish: last.finish_reason };
  result.append(facts({ ...totals(strip.tokens), ...about, ...origin(last) }));
  return text;
}

function showSideBySide(sides, result) {
  const [first, second] = sides.map(ofScores);
  const subtraction = `${sides[1].replica} minus ${sides[0].replica}`;
  const differences = first.map((token, at) => difference(second[at].logprob, token.logprob));
  differences.forEach((value, at) => {
    if (value !== null) first[at].note = second[at].note = `${subtraction}: ${figure(value)}`;
  });
  const strips = sides.map(({ replica }) => new Strip(`Tokens on ${replica}`));
  const plot = new Plot(`Logprob difference at each token: ${subtraction}`, differences);
  const columns = [first, second].map((tokens, side) => {
    strips[side].add(tokens);
    strips[side].onPoint = (index) =>
      [plot, strips[1 - side]].forEach((other) => other.mark(index));
    const about = facts({ ...totals(tokens), Version: sides[side].weight_version });
    return element("div", {}, element("h3", {}, sides[side].replica), strips[side].node, about);
  });
  plot.onPoint = (index, place) => strips[1].point(index, place);
  result.append(
    plot.node,
    facts(spread(differences)),
    element("div", { class: "pair" }, ...columns),
  );
}

function difference(ours, theirs) {
  if (ours === null) return null;
  // Two logprobs of minus infinity agree, though their difference is NaN.
  return ours === theirs ? 0 : ours - theirs;
}

function spread(differences) {
  const sizes = differences.filter((value) => value !== null).map(Math.abs);
  if (!sizes.length) return {};
  return {
    "Largest absolute difference": figure(sizes.reduce((most, size) => Math.max(most, size))),
    "Mean absolute difference": figure(sizes.reduce((sum, size) => sum + size) / sizes.length),
  };
}

function origin({ replica, weight_version }) {
  return { Replica: replica, Version: weight_version };
}
