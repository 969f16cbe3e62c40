// The view of each tab. Each runs its requests, fills `run.result`, and throws errors for the user.

import { chat } from "./chat.js";
import { compare } from "./compare.js";
import { facts } from "./dom.js";
import { call } from "./gateway.js";
import { generate } from "./generation.js";
import { totals } from "./numbers.js";
import { Strip } from "./strip.js";
import { ofCompletion, ofScores } from "./tokens.js";
import { showTrajectory } from "./trajectories.js";

export const VIEWS = {
  complete: ([request], run) => generate(request, run, ofCompletion),
  chat,
  score,
  compare,
  session: ([request], run) => showTrajectory(request, run, 0),
};

async function score([request], { result, signal, say }) {
  say("Scoring");
  const [scores] = (await call(request, { signal })).data;
  const strip = new Strip("Scored tokens");
  strip.add(ofScores(scores));
  const { replica, weight_version: version } = scores;
  const origin = { Model: request.body.model, Replica: replica, Version: version };
  result.append(facts({ ...totals(strip.tokens), ...origin }), strip.node);
}
