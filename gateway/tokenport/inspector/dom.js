// Helpers that build all of the page's DOM. A string always becomes a text node, never markup.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

export function shape(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function button(label, action) {
  const node = element("button", { type: "button" }, label);
  node.addEventListener("click", action);
  return node;
}

/** Return a list of names and values, leaving out the names that have no value. */
export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value !== null && value !== undefined);
  const entry = ([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, String(value)));
  return element("dl", { class: "facts" }, ...given.map(entry));
}

/** Fill a menu from [value, label] pairs. An unchanged menu is left alone, as it may be open. */
export function setOptions(select, pairs) {
  const present = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(present) === JSON.stringify(pairs)) return;
  const chosen = select.value;
  select.replaceChildren(...pairs.map(([value, label]) => element("option", { value }, label)));
  if (pairs.some(([value]) => value === chosen)) select.value = chosen;
}

/** Set a text only if it differs, so that a screen reader does not announce it again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Return the index that an arrow key, Home or End moves to, or undefined for any other key. */
export function moved(key, index, count) {
  const to = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: count - 1 }[key];
  return to === undefined ? undefined : Math.max(0, Math.min(count - 1, to));
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
