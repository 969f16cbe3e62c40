// Builds requests from the form, both for running them and for copying them as code.
// A form that makes no request throws an error for the user.

import { $ } from "./dom.js";
import { messagesToSend, needsMessage } from "./conversation.js";
import { chosenModel } from "./models.js";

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
  chat(options) {
    const messages = messagesToSend(options).map((each) => each.read());
    if (!messages.length) throw new Error("Write a message first.");
    if (!options.redoes && needsMessage())
      throw new Error("Write the next message first, or redo the last reply.");
    const { scored, top, body } = sampling();
    const logprobs = scored && { logprobs: true, top_logprobs: top };
    return [{ path: "v1/chat/completions", body: { ...body, messages, ...tools(), ...logprobs } }];
  },
  score: () => [scoring(fields.replica.value)],
  compare() {
    const hasTwo = () => Boolean(fields.against.value);
    if (hasTwo()) return [scoring(fields.base.value), scoring(fields.against.value)];
    const message =
      "Comparing takes two different replicas. A model gets more in the gateway's config file.";
    throw Object.assign(new Error(message), { isOver: hasTwo });
  },
  session: () => [
    { path: `sessions/${encodeURIComponent(fields.session.value.trim())}/trajectories` },
  ],
};

function tools() {
  if (!fields.tools.value.trim()) return {};
  try {
    return { tools: [JSON.parse(fields.tools.value)].flat() };
  } catch (error) {
    throw new Error(`The tools are not valid JSON. ${error.message}`);
  }
}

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
