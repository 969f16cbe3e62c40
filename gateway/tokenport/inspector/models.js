// What `/v1/models` last said, and the polling that keeps it true.

import { $ } from "./dom.js";
import { callPromptly } from "./gateway.js";

const SOON = 2000;
const LATER = 10000;
const listeners = [];
let timer;
let sent = 0;
let applied = 0;

export let models = [];
/** The error of the latest poll, or null if it worked. */
export let problem = null;

/** Return the model that is chosen in the menu. */
export function chosenModel() {
  return models.find(({ id }) => id === $("#model").value) ?? { replicas: [], defaults: {} };
}

/** Call `listener` after each poll, with a test of whether that poll shows an error to be over. */
export function onModels(listener) {
  listeners.push(listener);
}

/** Fetch the models now, and again periodically while the page is visible. */
export async function refreshModels() {
  const number = ++sent;
  const reply = await callPromptly("v1/models").catch((error) => ({ error }));
  // A slow poll must not overwrite a later one.
  if (number < applied) return;
  applied = number;
  const [hadProblem, before] = [problem !== null, readyNames()];
  [models, problem] = [reply.data ?? models, reply.error ?? null];
  const gained = readyNames().filter((name) => !before.includes(name));
  const gainedModels = gained.map((name) => name.slice(0, name.lastIndexOf("@")));
  const isOver = ({ status, model }) => {
    if (problem) return false;
    if (hadProblem && [0, 401, 502, 504].includes(status)) return true;
    return (status === 404 || status >= 500) && [...gained, ...gainedModels].includes(model);
  };
  for (const listener of listeners) listener(isOver);
  const isLoading = chosenModel().replicas.some(({ state }) => state === "loading");
  const delay = isLoading || problem?.status === 0 ? SOON : LATER;
  clearTimeout(timer);
  timer = setTimeout(() => document.hidden || refreshModels(), delay);
}

function readyNames() {
  return (problem ? [] : models.filter(({ paused }) => !paused)).flatMap(({ id, replicas }) =>
    replicas.filter(({ state }) => state === "ready").map(({ name }) => `${id}@${name}`),
  );
}
