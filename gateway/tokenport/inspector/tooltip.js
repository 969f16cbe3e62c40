// The box that shows one token's numbers and alternatives. It always fits in the window.

import { $, element } from "./dom.js";
import { figure, percent } from "./numbers.js";
import { quoted } from "./tokens.js";

const GAP = 6;
const box = $("#tooltip");
let shown = null;

/** Show a token's box beside the rectangle that `locate` returns. */
export function showTooltip(locate, token) {
  const isNew = box.hidden || shown.token !== token;
  shown = { locate, token };
  box.hidden = false;
  if (isNew) fit(token);
  place(locate());
}

/** Hide the box, and return whether it was open. */
export function hideTooltip() {
  const wasOpen = !box.hidden;
  box.hidden = true;
  return wasOpen;
}

/** Fill the box. Rows that are too many go into more columns, and failing that are left out. */
function fit(token) {
  const { clientWidth, clientHeight } = document.documentElement;
  const isTooTall = () => box.offsetHeight > clientHeight - 2 * GAP;
  const mostColumns = Math.max(1, Math.floor(clientWidth / 300));
  let [columns, count] = [1, token.alternatives.length];
  // Measure the box in the corner, where the window's edge does not squeeze it.
  box.style.left = "0";
  fill(token, columns, count);
  while (isTooTall() && count) {
    if (columns < mostColumns) columns += 1;
    else count = Math.floor(count * 0.9);
    fill(token, columns, count);
  }
}

function fill(token, columns, count) {
  const line = (...parts) => element("p", {}, ...parts);
  const quiet = (text) => element("span", { class: "quiet" }, text);
  const id = token.id === undefined ? "" : ` id ${token.id}`;
  box.style.setProperty("--columns", columns);
  box.replaceChildren(
    line(element("code", {}, quoted(token.spelling)), quiet(id)),
    token.logprob === null
      ? line(token.whyUnscored ?? "Nothing comes before it, so it has no logprob.")
      : tables(token, columns, count),
  );
  const all = token.alternatives.length;
  if (count < all) box.append(line(quiet(`The window has room for ${count} of ${all}.`)));
  if (token.note) box.append(line(token.note));
}

function tables(token, columns, count) {
  const isChosen = (other) => other.spelling === token.spelling && other.logprob === token.logprob;
  const listed = token.alternatives.slice(0, count);
  if (!listed.some(isChosen)) listed.push(token);
  const row = (tag, attributes, ...cells) =>
    element("tr", attributes, ...cells.map((cell) => element(tag, {}, cell)));
  const rows = listed.map((each) =>
    row(
      "td",
      isChosen(each) ? { class: "chosen" } : {},
      quoted(each.spelling),
      figure(each.logprob, 5),
      percent(each.logprob),
    ),
  );
  const length = Math.ceil(rows.length / columns);
  const node = element("div", { class: "tables" });
  while (rows.length) {
    const names = row("th", {}, "Token", "Logprob", "Chance");
    node.append(element("table", {}, names, ...rows.splice(0, length)));
  }
  return node;
}

/** Put the box below the token, or else above it, or else at its side. */
function place({ left, right = left, top, bottom }) {
  const { clientWidth, clientHeight } = document.documentElement;
  box.style.left = "0";
  const { offsetWidth: width, offsetHeight: height } = box;
  let [x, y] = [left, bottom + GAP];
  if (y + height + GAP > clientHeight) y = top - GAP - height;
  if (y < GAP) {
    x = right + width + 2 * GAP > clientWidth ? left - GAP - width : right + GAP;
    y = top - height / 2;
  }
  const within = (start, size, room) => `${Math.max(GAP, Math.min(start, room - size - GAP))}px`;
  box.style.left = within(x, width, clientWidth);
  box.style.top = within(y, height, clientHeight);
}

addEventListener("scroll", () => {
  if (box.hidden) return;
  const token = shown.locate();
  if (token && token.bottom > 0 && token.top < innerHeight) place(token);
  else hideTooltip();
});
addEventListener("resize", hideTooltip);
