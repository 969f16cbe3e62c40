// The editable conversation of the chat tab.

import { $, button, element, setOptions } from "./dom.js";

const ROLES = ["system", "user", "assistant"];

export function addMessage(role, content = "") {
  const select = element("select", { "aria-label": "Role" });
  setOptions(
    select,
    ROLES.map((each) => [each, each]),
  );
  select.value = role;
  const text = element("textarea", { rows: 2, "aria-label": "Message" }, content);
  const remove = button("Remove", () => {
    item.remove();
    $("#add-message").focus();
  });
  const item = element("li", {}, select, text, remove);
  $("#messages").append(item);
  return text;
}

export function readMessages() {
  return [...$("#messages").children].map((item) => ({
    role: item.querySelector("select").value,
    content: item.querySelector("textarea").value,
  }));
}
