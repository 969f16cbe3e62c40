// The one way in which the page is built. A string always becomes a text node, never markup.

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

/** A list of names with values, less those that have none. */
export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value !== null && value !== undefined);
  const entry = ([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, String(value)));
  return element("dl", { class: "facts" }, ...given.map(entry));
}

/** Takes pairs of value and label. Leaves the menu alone if they are the same, as it may be open. */
export function setOptions(select, pairs) {
  const present = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(present) === JSON.stringify(pairs)) return;
  const chosen = select.value;
  select.replaceChildren(...pairs.map(([value, label]) => element("option", { value }, label)));
  if (pairs.some(([value]) => value === chosen)) select.value = chosen;
}

/** Where an arrow key, Home or End leads from an index. Undefined for any other key. */
export function moved(key, index, count) {
  const to = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: count - 1 }[key];
  return to === undefined ? undefined : Math.max(0, Math.min(count - 1, to));
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
