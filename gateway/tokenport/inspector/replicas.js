// The panel of replicas.

import { $, element, facts, setText } from "./dom.js";
import { chosenModel, problem } from "./models.js";

export function showReplicas() {
  const { replicas, context_length: length, paused } = chosenModel();
  const about = [length && `Context of ${length} tokens`, paused && "The model is paused"];
  $("#about-model").textContent = problem ? "" : about.filter(Boolean).join(". ");
  const message = problem?.status === 401 ? "A valid API key is needed." : problem?.message;
  setText($("#gateway-problem"), message ?? "");
  // A state that can no longer be confirmed is not shown.
  $("#replicas").replaceChildren(...(problem ? [] : replicas.map(card)));
}

function card({ name, state, reason, engine, device, precision, weight_version, in_flight }) {
  const title = element(
    "h3",
    {},
    element("span", {}, name),
    element("span", { class: `state ${state}` }, state),
  );
  const about = facts({
    Engine: engine,
    Device: device,
    Precision: precision,
    Version: weight_version,
    "In flight": in_flight,
  });
  return element(
    "li",
    {},
    title,
    about,
    ...(reason ? [element("p", { class: "quiet" }, reason)] : []),
  );
}
