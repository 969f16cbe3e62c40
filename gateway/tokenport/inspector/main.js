// The page's entry point. A run builds requests in `requests.js` and shows them in `views.js`.

import { $, moved } from "./dom.js";
import { askForKey, hasKey } from "./gateway.js";
import { addMessage } from "./messages.js";
import { refreshModels, showReplicas } from "./replicas.js";
import { REQUESTS } from "./requests.js";
import { copyAs } from "./snippets.js";
import { legend } from "./strip.js";
import { hideTooltip } from "./tooltip.js";
import { suggestSessions } from "./trajectories.js";
import { VIEWS } from "./views.js";

const form = $("#request");
const tabs = [...document.querySelectorAll('[role="tab"]')];
let mode;
let running = null;

async function run() {
  clear();
  const own = (running = new AbortController());
  const { signal } = own;
  showRunning(true);
  try {
    await VIEWS[mode](REQUESTS[mode](), $("#result"), signal);
  } catch (error) {
    if (running === own)
      showError(signal.aborted ? "Stopped before the reply was whole." : error.message);
  }
  if (running === own) showRunning(false);
  refreshModels();
}

function clear() {
  running?.abort();
  running = null;
  showRunning(false);
  hideTooltip();
  $("#error").hidden = $("#snippet").hidden = true;
  // Use a new node, so that a run that is just ending cannot write into the next run's result.
  $("#result").replaceWith($("#result").cloneNode());
}

function showRunning(isRunning) {
  if (!isRunning && document.activeElement === $("#stop")) $("#run").focus();
  $("#stop").disabled = !isRunning;
  $("#result").setAttribute("aria-busy", isRunning);
}

function showError(message) {
  $("#error").textContent = message;
  $("#error").hidden = false;
}

function choose(tab) {
  mode = tab.dataset.mode;
  for (const each of tabs) {
    each.setAttribute("aria-selected", each === tab);
    each.tabIndex = each === tab ? 0 : -1;
  }
  $("#panel").setAttribute("aria-labelledby", tab.id);
  for (const group of form.querySelectorAll("[data-for]")) {
    group.hidden = group.disabled = !group.dataset.for.split(" ").includes(mode);
  }
  clear();
  showReplicas();
  if (mode === "session") suggestSessions();
}

for (const tab of tabs) {
  tab.addEventListener("click", () => tab.dataset.mode === mode || choose(tab));
  tab.addEventListener("keydown", (event) => {
    const next = tabs[moved(event.key, tabs.indexOf(tab), tabs.length)];
    if (!next) return;
    event.preventDefault();
    next.focus();
    next.click();
  });
}
for (const copy of form.querySelectorAll("[data-copy]")) {
  copy.addEventListener(
    "click",
    () => form.reportValidity() && copyAs(copy.dataset.copy, REQUESTS[mode]()),
  );
}
form.addEventListener("submit", (event) => {
  event.preventDefault();
  run();
});
document.addEventListener("keydown", (event) => {
  if ($("#key-dialog").open) return;
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  } else if (event.key === "Escape") {
    hideTooltip();
    $("#snippet").hidden = true;
    running?.abort();
  }
});
document.addEventListener("visibilitychange", () => document.hidden || refreshModels());
$("#stop").addEventListener("click", () => running?.abort());
$("#add-message").addEventListener("click", () => addMessage("user").focus());
$("#model").addEventListener("change", () => {
  clear();
  showReplicas();
});
$("#change-key").hidden = !hasKey();
$("#change-key").addEventListener("click", async () => (await askForKey()) && refreshModels(true));

$("#shades").append(...legend());
addMessage("user", "Why is the sky blue? Answer in one sentence.");
choose(tabs[0]);
refreshModels(true);
