// Shows a text as shaded tokens. The strip is one Tab stop, and the arrow keys move within it.

import { element, moved } from "./dom.js";
import { bytesOf, quoted } from "./tokens.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

// The logprob at which the shade is deepest.
const DEEPEST = -10;

export function legend() {
  return [0, -0.5, -2, -5, DEEPEST].map((logprob) =>
    shaded(element("i", {}, String(logprob).replace("-", "−")), logprob),
  );
}

/** Shade a token by its logprob's square root, so that the many tokens near 0 still differ. */
function shaded(node, logprob) {
  const depth = Math.sqrt(Math.min(1, Math.max(0, logprob / DEEPEST)));
  node.style.setProperty("--surprise", depth.toFixed(4));
  return node;
}

export class Strip {
  tokens = [];
  /** Called with the index of the token that is pointed at, or null. */
  onPoint = () => {};
  #spans = [];
  #current = null;
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });

  constructor(label, given = "") {
    const attributes = {
      class: "tokens",
      role: "listbox",
      "aria-label": label,
      "aria-orientation": "horizontal",
    };
    this.node = element("div", attributes, element("span", { class: "given" }, given));
    const index = (event) => this.#spans.indexOf(event.target.closest(".token"));
    this.node.addEventListener("pointermove", (event) => this.point(index(event)));
    this.node.addEventListener("pointerleave", () =>
      this.point(this.#spans.indexOf(document.activeElement)),
    );
    this.node.addEventListener("focusin", (event) => this.#focused(index(event)));
    this.node.addEventListener("focusout", () => this.point(-1));
    this.node.addEventListener("keydown", (event) => {
      const to = moved(event.key, index(event), this.#spans.length);
      if (to === undefined) return;
      event.preventDefault();
      this.#spans[to].focus();
    });
  }

  add(tokens) {
    for (const token of tokens) {
      const span = this.#span(token);
      this.tokens.push(token);
      this.#spans.push(span);
      this.node.append(span);
    }
  }

  /** Show the alternatives of the token at `index`, or hide them if there is no such token. */
  point(index, place) {
    const span = this.#spans[index];
    this.mark(index);
    this.onPoint(span ? index : null);
    if (span) showTooltip(() => place ?? span.getClientRects()[0], this.tokens[index]);
    else hideTooltip();
  }

  mark(index) {
    this.#current?.classList.remove("current");
    this.#current = this.#spans[index];
    this.#current?.classList.add("current");
  }

  #focused(index) {
    this.node.querySelector('[tabindex="0"]').tabIndex = -1;
    this.#spans[index].tabIndex = 0;
    // The browser scrolls only after this event, which is too late for placing the box.
    this.#spans[index].scrollIntoView({ block: "nearest" });
    this.point(index);
  }

  #span(token) {
    // A character is shown with the token that completes it.
    const text = this.#decoder.decode(bytesOf(token.spelling), { stream: true });
    const lines = (text || "·").split("\n");
    const parts = lines.flatMap((line, at) =>
      at ? [element("span", { class: "break" }, "↵\n"), line] : [line],
    );
    const attributes = {
      class: "token",
      role: "option",
      "aria-label": quoted(token.spelling),
      "aria-describedby": "tooltip",
    };
    const span = element(
      "span",
      { ...attributes, tabindex: this.#spans.length ? -1 : 0 },
      ...parts,
    );
    span.classList.toggle("partial", !text);
    span.classList.toggle("unscored", token.logprob === null);
    return shaded(span, token.logprob);
  }
}
