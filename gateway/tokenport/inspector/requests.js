// Builds requests from the form, both for running them and for copying them as code.

import { $ } from "./dom.js";
import { readMessages } from "./messages.js";
import { chosenModel } from "./replicas.js";

const fields = $("#request").elements;

export const REQUESTS = {
  complete() {
    const { scored, top, body } = sampling();
    return [
      {
        path: "v1/completions",
        body: { ...body, prompt: fields.prompt.value, ...(scored && { logprobs: top }) },
      },
    ];
  },
  chat() {
    const { scored, top, body } = sampling();
    const logprobs = scored && { logprobs: true, top_logprobs: top };
    return [
      { path: "v1/chat/completions", body: { ...body, messages: readMessages(), ...logprobs } },
    ];
  },
  score: () => [scoring(fields.replica.value)],
  compare: () => [scoring(fields.base.value), scoring(fields.against.value)],
  session: () => [
    { path: `sessions/${encodeURIComponent(fields.session.value.trim())}/trajectories` },
  ],
};

function sampling() {
  const replica = fields.replica.value;
  const body = { model: modelAt(replica), stream: true };
  // A field that is left empty takes the model's default.
  for (const name of ["max_tokens", "temperature", "top_p", "seed"]) {
    if (fields[name].value !== "") body[name] = fields[name].valueAsNumber;
  }
  const scored = can(replica, "logprobs");
  // Under greedy decoding every logprobs mode is raw, and the result should say so.
  const isGreedy = (body.temperature ?? chosenModel().defaults.temperature) === 0;
  if (scored) body.logprobs_mode = isGreedy ? "raw" : fields.logprobs_mode.value;
  if (can(replica, "return_token_ids")) body.return_token_ids = true;
  return { scored, top: alternatives(replica), body };
}

function scoring(replica) {
  return {
    path: "v1/logprobs",
    body: {
      model: modelAt(replica),
      prompt: fields.text.value,
      top_logprobs: alternatives(replica),
    },
  };
}

function modelAt(replica) {
  return replica ? `${$("#model").value}@${replica}` : $("#model").value;
}

function alternatives(replica) {
  return can(replica, "top_logprobs") ? fields.alternatives.valueAsNumber : 0;
}

/** Check a capability. Some engines return only text, and must not be asked for more. */
function can(name, capability) {
  const replicas = chosenModel().replicas.filter((replica) => !name || replica.name === name);
  return !replicas.length || replicas.some((replica) => replica.capabilities.includes(capability));
}
