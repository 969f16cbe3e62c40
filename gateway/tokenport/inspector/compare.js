// Scores one text on two replicas, and shows them side by side.

import { element, facts } from "./dom.js";
import { call } from "./gateway.js";
import { figure, totals } from "./numbers.js";
import { Plot } from "./plot.js";
import { Strip } from "./strip.js";
import { ofScores } from "./tokens.js";

export async function compare(requests, { result, signal, say }) {
  const sides = [];
  // One after the other, since a key may allow only one open request.
  for (const request of requests) {
    say(`Scoring on ${request.body.model} (${sides.length + 1} of 2)`);
    sides.push((await call(request, { signal })).data[0]);
  }
  if (sides[0].replica === sides[1].replica) {
    throw new Error(`Both requests went to ${sides[0].replica}, so there is nothing to compare.`);
  }
  if (String(sides[0].token_ids) !== String(sides[1].token_ids)) {
    throw new Error("The model's tokenizer changed between the two requests. Run them again.");
  }
  if (sides[0].token_ids.length < 2)
    throw new Error("A text's first token has no logprob, so give a longer one.");
  showSideBySide(sides, requests[0].body.model.replace(/@[^@]*$/, ""), result);
}

function showSideBySide(sides, model, result) {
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
    const attributes = { role: "group", "aria-label": sides[side].replica };
    return element("div", attributes, about, strips[side].node);
  });
  plot.onPoint = (index, place) => strips[1].point(index, place);
  const names = sides.map(({ replica }) => element("h3", {}, replica));
  result.append(
    facts({ ...spread(differences), Model: model }),
    element("div", { class: "pinned" }, plot.node, element("div", { class: "pair" }, ...names)),
    element("div", { class: "pair columns" }, ...columns),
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
