// Formats a request as a command or a program. The API key appears only as its variable's name.

import { $ } from "./dom.js";
import { hasKey } from "./gateway.js";

const KEY_VARIABLE = "TOKENPORT_API_KEY";
const SDK_CALLS = { "v1/completions": "completions", "v1/chat/completions": "chat.completions" };
const NOT_IN_THE_SDK = ["logprobs_mode", "return_token_ids"];

export async function copyAs(language, requests) {
  const figure = $("#snippet");
  const [caption, code] = figure.children;
  code.textContent = language === "curl" ? requests.map(curl).join("\n") : python(requests);
  figure.hidden = false;
  try {
    await navigator.clipboard.writeText(code.textContent);
    caption.textContent = "Copied:";
  } catch {
    // A page that came over plain HTTP from another machine has no clipboard.
    getSelection().selectAllChildren(code);
    caption.textContent = document.execCommand("copy") ? "Copied:" : "Press Ctrl+C to copy:";
  }
}

/** Hide the copied request, and return whether it was in view. */
export function hideSnippet() {
  const figure = $("#snippet");
  const wasOpen = !figure.hidden;
  if (figure.contains(document.activeElement)) $("#run").focus();
  figure.hidden = true;
  return wasOpen;
}

function curl({ path, body }) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl -sS${body?.stream ? "N" : ""} ${quote(address(path))}`,
    ...(hasKey() ? [`-H "Authorization: Bearer $${KEY_VARIABLE}"`] : []),
    ...(body ? ["-H 'Content-Type: application/json'", `-d ${quote(JSON.stringify(body))}`] : []),
  ].join(" \\\n  ");
}

function python(requests) {
  const key = hasKey() ? `os.environ["${KEY_VARIABLE}"]` : '"unused"';
  return [
    ...(hasKey() ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(address("v1"))}, api_key=${key})`,
    ...requests.flatMap((each) => (each.body ? (each.body.stream ? streamed : scored) : got)(each)),
    "",
  ].join("\n");
}

function streamed({ path, body }) {
  const entries = Object.entries(body);
  const known = entries.filter(([name]) => !NOT_IN_THE_SDK.includes(name));
  const extra = Object.fromEntries(entries.filter(([name]) => NOT_IN_THE_SDK.includes(name)));
  return [
    `stream = client.${SDK_CALLS[path]}.create(`,
    ...[...known, ["extra_body", extra]].map(([name, value]) => `    ${name}=${literal(value)},`),
    ")",
    "for chunk in stream:",
    "    print(chunk.to_json(indent=None))",
  ];
}

function scored({ body }) {
  return [
    `reply = client.post("/logprobs", cast_to=object, body=${literal(body)})`,
    'print(reply["data"][0]["logprobs"])',
  ];
}

function got({ path }) {
  return [`print(client.get(${literal(address(path))}, cast_to=object)["data"])`];
}

function literal(value) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value)
    .map(([name, each]) => `${literal(name)}: ${literal(each)}`)
    .join(", ")}}`;
}

function address(path) {
  return new URL(path, location.href).href;
}
