// One editable message of the chat: its role and text, and a reply's reasoning and tool calls.

import { $, button, element, setOptions, setText } from "./dom.js";

const ROLES = ["system", "user", "assistant", "tool"];

export class Message {
  node = element("li");
  text = element("textarea", { rows: 1, "aria-label": "Message" });
  #role = element("select", { "aria-label": "Role" });
  #callId = element("input", { autocomplete: "off" });
  #reasoning = element("textarea", { rows: 1, class: "reasoning" });
  #calls = [];
  #callList = element("div", { class: "calls" });
  #note = element("p", { class: "quiet" });
  /** For a reply: the message and ids as they were sampled, and how its fields first read. */
  #sampled = null;

  constructor({ role, content = "", tool_call_id: callId = "" }, onRemove) {
    setOptions(
      this.#role,
      ROLES.map((each) => [each, each]),
    );
    [this.#role.value, this.text.value, this.#callId.value] = [role, content, callId];
    const body = element(
      "div",
      { class: "message" },
      element("label", { class: "inline" }, "Call id", this.#callId),
      element("label", {}, "Reasoning", this.#reasoning),
      this.text,
      this.#callList,
      this.#note,
    );
    this.node.append(this.#role, body, button("Remove", onRemove));
    this.node.addEventListener("input", () => this.refresh());
    this.refresh();
  }

  get role() {
    return this.#role.value;
  }

  get isReply() {
    return this.#sampled !== null && this.role === "assistant";
  }

  /** Whether there is nothing to send. A tool's result may be empty. */
  get isBlank() {
    const { content, reasoning_content: reasoning, tool_calls: calls } = this.#written();
    return this.role !== "tool" && !content && !reasoning && !calls && !this.#ids();
  }

  /** Keep the user from editing what the next chunk would overwrite. */
  setStreaming(isStreaming) {
    this.node.setAttribute("aria-busy", isStreaming);
    this.#role.disabled = isStreaming;
    for (const field of this.node.querySelectorAll("textarea")) field.readOnly = isStreaming;
  }

  /** Show a reply so far. Its `ids` are of `model`, and are empty if the engine gives none. */
  showReply(message, ids, model) {
    this.text.value = message.content;
    this.#reasoning.value = message.reasoning_content ?? "";
    message.tool_calls?.forEach((call, at) => {
      this.#calls[at] ??= this.#addCall(call);
      this.#calls[at].field.value = call.function.arguments;
    });
    this.#sampled = { message, ids, model, shown: JSON.stringify(this.#written()) };
    this.refresh();
  }

  /** Send the reply as text from now on, since the gateway has refused its ids. */
  dropIds() {
    this.#sampled.wasRefused = true;
    this.refresh();
  }

  /** Return the message as the API takes it. */
  read() {
    // A textarea rewrites line ends, so an unedited reply is not read from it.
    const message = this.#isUnedited() ? this.#sampled.message : this.#written();
    const ids = this.#ids();
    return structuredClone({ ...message, ...(ids && { token_ids: ids }) });
  }

  refresh() {
    const { isReply } = this;
    this.#callId.parentNode.hidden = this.role !== "tool";
    this.#reasoning.parentNode.hidden = !(isReply && this.#sampled.message.reasoning_content);
    this.#callList.hidden = !(isReply && this.#calls.length);
    this.#note.hidden = !isReply;
    if (!isReply) return;
    const reason = this.#whyNoIds();
    const count = this.#sampled.ids.length;
    const withIds = `Goes back with its ${count} token ${count === 1 ? "id" : "ids"}.`;
    setText(this.#note, reason ? `Goes back as text: ${reason}.` : withIds);
  }

  #ids() {
    return this.isReply && !this.#whyNoIds() ? this.#sampled.ids : null;
  }

  #whyNoIds() {
    const { ids, model, wasRefused } = this.#sampled;
    if (!this.#isUnedited()) return "it was edited";
    if (!ids.length) return "it came with no token ids";
    if (model !== $("#model").value) return `${model} wrote it`;
    return wasRefused ? "the gateway found that its token ids do not spell it" : null;
  }

  #isUnedited() {
    return this.#sampled?.shown === JSON.stringify(this.#written());
  }

  #written() {
    const message = { role: this.role, content: this.text.value };
    if (this.role === "tool" && this.#callId.value) message.tool_call_id = this.#callId.value;
    if (this.role !== "assistant") return message;
    if (this.#reasoning.value) message.reasoning_content = this.#reasoning.value;
    const calls = this.#calls.map(({ call, field }) => ({
      ...call,
      function: { name: call.function.name, arguments: field.value },
    }));
    return calls.length ? { ...message, tool_calls: calls } : message;
  }

  #addCall(call) {
    const field = element("textarea", { rows: 1, readonly: "" });
    const name = element("code", {}, call.function.name);
    const title = element("span", {}, "Calls ", name, ` (${call.id}) with`);
    this.#callList.append(element("label", {}, title, field));
    return { call, field };
  }
}
