// The page's entry point. A run builds requests in `requests.js` and shows them in `views.js`.

import { $, moved, setText } from "./dom.js";
import { askForKey } from "./key.js";
import { fillMenus } from "./menus.js";
import { addMessage, hasReplyToRedo, needsMessage } from "./conversation.js";
import { onModels, problem, refreshModels } from "./models.js";
import { showReplicas } from "./replicas.js";
import { REQUESTS } from "./requests.js";
import { Runner } from "./runner.js";
import { copyAs, hideSnippet } from "./snippets.js";
import { legend } from "./strip.js";
import { hideTooltip } from "./tooltip.js";
import { suggestSessions } from "./trajectories.js";
import { VIEWS } from "./views.js";

const form = $("#request");
const tabs = [...document.querySelectorAll('[role="tab"]')];
const runners = new Map(tabs.map((tab) => [tab.dataset.mode, new Runner(show, refreshModels)]));
let mode;

function run(options) {
  const [runner, build, view] = [runners.get(mode), REQUESTS[mode], VIEWS[mode]];
  // A form that makes no request must not cost the tab its result.
  if (!requestsOrRefusal(options)) return;
  hideTooltip();
  hideSnippet();
  runner.start((context) => view(build(options), context, options));
}

function requestsOrRefusal(options) {
  try {
    return form.reportValidity() ? REQUESTS[mode](options) : null;
  } catch (error) {
    runners.get(mode).refuse(error);
    return null;
  }
}

/** Show the state of the chosen tab's runner. */
function show() {
  const { result, error, activity, isRunning, startedAt } = runners.get(mode);
  if ($("#result") !== result) $("#result").replaceWith(result);
  result.setAttribute("aria-busy", isRunning);
  if (!isRunning && document.activeElement === $("#stop")) $("#run").focus();
  $("#stop").disabled = $("#working").hidden = !isRunning;
  $("#redo").disabled = !hasReplyToRedo();
  const isWaiting = isRunning && problem?.status === 0;
  setText($("#activity"), isWaiting ? "Waiting: the gateway does not answer" : activity);
  const seconds = isRunning ? Math.floor((Date.now() - startedAt) / 1000) : 0;
  setText($("#elapsed"), seconds ? `${seconds} s` : "");
  setText($("#error"), error?.message ?? "");
  $("#error").hidden = !error;
  for (const tab of tabs) tab.classList.toggle("running", runners.get(tab.dataset.mode).isRunning);
}

function showModel() {
  fillMenus();
  showReplicas();
  show();
}

function dropErrors(isOver) {
  for (const runner of runners.values()) runner.dropError(isOver);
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
  hideTooltip();
  hideSnippet();
  showModel();
  if (mode === "session") suggestSessions();
}

async function changeKey(refusal) {
  if (!(await askForKey(refusal))) return;
  dropErrors();
  refreshModels();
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
  copy.addEventListener("click", () => {
    // A chat with no new message stands for the request that made its last reply.
    const requests = requestsOrRefusal({ redoes: needsMessage() });
    if (requests) copyAs(copy.dataset.copy, requests);
  });
}
form.addEventListener("submit", (event) => {
  event.preventDefault();
  run({ redoes: false });
});
// An error and a copied request are both about the form as it was.
form.addEventListener("input", () => {
  hideSnippet();
  runners.get(mode).dropError();
  show();
});
document.addEventListener("keydown", (event) => {
  if ($("#key-dialog").open || event.repeat || event.isComposing) return;
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  } else if (event.key === "Escape") {
    if (!hideTooltip() && !hideSnippet()) runners.get(mode).stop();
  }
});
document.addEventListener("visibilitychange", () => document.hidden || refreshModels());
$("#stop").addEventListener("click", () => runners.get(mode).stop());
$("#redo").addEventListener("click", () => run({ redoes: true }));
$("#add-message").addEventListener("click", () => addMessage());
$("#change-key").addEventListener("click", () => changeKey());
$("#model").addEventListener("change", () => {
  hideSnippet();
  dropErrors();
  showModel();
});
form.elements.session.addEventListener("focus", suggestSessions);
onModels((isOver) => {
  showModel();
  dropErrors((error) => isOver(error) || error.isOver?.());
});
setInterval(() => runners.get(mode).isRunning && show(), 1000);

$("#shades").append(...legend());
choose(tabs[0]);
await refreshModels();
if (problem?.status === 401) changeKey(problem);
