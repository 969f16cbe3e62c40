// The form's menus of models and replicas, and the defaults that its empty fields show.

import { $, setOptions } from "./dom.js";
import { chosenModel, models } from "./models.js";

const TASK_LABELS = { embed: " (embeddings)", transcribe: " (transcription)" };
const fields = $("#request").elements;
// The two replicas to compare, as they were before the latest choice.
let pair = [];

export function fillMenus() {
  // Models that do not generate come last, since only the panel has a use for them.
  const ordered = models.toSorted(
    (one, other) => (one.task !== "generate") - (other.task !== "generate"),
  );
  setOptions(
    $("#model"),
    ordered.map(({ id, task }) => [id, id + (TASK_LABELS[task] ?? "")]),
  );
  const { replicas, defaults } = chosenModel();
  const options = replicas.map(({ name }) => [name, name]);
  setOptions(fields.replica, [["", "any"], ...options]);
  setOptions(fields.base, options);
  setOptions(fields.against, options.length > 1 ? options : [["", "no other replica"]]);
  choosePair(replicas);
  for (const name of ["temperature", "top_p"]) fields[name].placeholder = defaults[name] ?? 1;
  const usual = $("#tab-chat").ariaSelected === "true" ? "all" : 16;
  fields.max_tokens.placeholder = defaults.max_tokens ?? usual;
  fields.seed.placeholder = defaults.seed ?? "random";
}

/** Keep the chosen replicas that still exist, and fill a gap with another, a ready one first. */
function choosePair(replicas) {
  const kept = pair.map((name) => replicas.find((each) => each.name === name)?.name);
  const others = replicas
    .filter(({ name }) => !kept.includes(name))
    .sort((one, other) => (other.state === "ready") - (one.state === "ready"))
    .map(({ name }) => name);
  pair = [0, 1].map((side) => kept[side] ?? others.shift()).filter(Boolean);
  // An open menu would lose its highlight if it were set again.
  [fields.base, fields.against].forEach((menu, side) => {
    if (menu.value !== (pair[side] ?? "")) menu.value = pair[side] ?? "";
  });
}

// Choosing the replica that the other menu has swaps the two.
[fields.base, fields.against].forEach((menu, side) =>
  menu.addEventListener("change", () => {
    if (menu.value === pair[1 - side]) pair.reverse();
    else pair[side] = menu.value;
    choosePair(chosenModel().replicas);
  }),
);
