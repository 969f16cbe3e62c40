// The box that shows one token's numbers and alternatives.

import { $, element } from "./dom.js";
import { figure, percent } from "./numbers.js";
import { quoted } from "./tokens.js";

const GAP = 6;
const box = $("#tooltip");

export function showTooltip(beside, token) {
  const id = token.id === undefined ? "" : ` id ${token.id}`;
  box.replaceChildren(
    element(
      "p",
      {},
      element("code", {}, quoted(token.spelling)),
      element("span", { class: "quiet" }, id),
    ),
    token.logprob === null
      ? element("p", {}, token.whyUnscored ?? "Nothing comes before it, so it has no logprob.")
      : table(token),
  );
  if (token.note) box.append(element("p", {}, token.note));
  box.hidden = false;
  place(beside);
}

export function hideTooltip() {
  box.hidden = true;
}

function table(token) {
  const isChosen = (other) => other.spelling === token.spelling && other.logprob === token.logprob;
  const listed = token.alternatives.some(isChosen)
    ? token.alternatives
    : [...token.alternatives, token];
  const row = (tag, attributes, ...cells) =>
    element("tr", attributes, ...cells.map((cell) => element(tag, {}, cell)));
  return element(
    "table",
    {},
    row("th", {}, "Token", "Logprob", "Chance"),
    ...listed.map((each) =>
      row(
        "td",
        isChosen(each) ? { class: "chosen" } : {},
        quoted(each.spelling),
        figure(each.logprob, 5),
        percent(each.logprob),
      ),
    ),
  );
}

function place({ left, top, bottom }) {
  // Measure the box in the corner, where the window's edge does not squeeze it.
  box.style.left = "0";
  const { offsetWidth: width, offsetHeight: height } = box;
  const goesAbove = bottom + GAP + height > innerHeight && top > height + GAP;
  box.style.left = `${scrollX + Math.max(0, Math.min(left, document.documentElement.clientWidth - width - GAP))}px`;
  box.style.top = `${scrollY + (goesAbove ? top - GAP - height : bottom + GAP)}px`;
}
