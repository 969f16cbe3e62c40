// The dialog that asks for an API key. A key is stored only once the gateway has accepted it.

import { $ } from "./dom.js";
import { callPromptly, hasKey, storeKey } from "./gateway.js";

const dialog = $("#key-dialog");
const input = dialog.querySelector("input");
const problem = $("#key-problem");
let asking = null;

/** Ask the user for a key, and resolve to whether one that works was given. */
export function askForKey(refusal) {
  $("#change-key").hidden = false;
  asking ??= new Promise((resolve) => {
    $("#key-title").textContent =
      hasKey() && !refusal ? "Change the API key" : "This gateway needs an API key";
    problem.textContent = (hasKey() && refusal?.message) || "";
    dialog.returnValue = "";
    dialog.onclose = () => {
      input.value = "";
      asking = null;
      resolve(dialog.returnValue === "accepted");
    };
    dialog.showModal();
  });
  return asking;
}

dialog.querySelector("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const [key, asked] = [input.value.trim(), asking];
  problem.textContent = "";
  const error = await callPromptly("v1/models", key).then(
    () => null,
    (failure) => failure,
  );
  // The user may have cancelled in the meantime.
  if (!dialog.open || asking !== asked) return;
  if (error) {
    problem.textContent = error.message;
    input.select();
  } else {
    storeKey(key);
    dialog.close("accepted");
  }
});
input.addEventListener("input", () => problem.replaceChildren());
$("#cancel-key").addEventListener("click", () => dialog.close());
$("#change-key").hidden = !hasKey();
