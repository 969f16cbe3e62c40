// The conversation of the chat tab: its messages in order, and where a reply goes.

import { $ } from "./dom.js";
import { Message } from "./message.js";

const list = $("#messages");
const byNode = new WeakMap();

/** Focus an empty message at the end, which is added unless there is one. */
export function addMessage() {
  const last = all().at(-1);
  const isFree = last?.role === "user" && last.isBlank;
  (isFree ? last : insert({ role: "user" })).text.focus();
}

/** Return the messages that a run sends. One that `redoes` stops short of the last reply. */
export function messagesToSend({ redoes }) {
  const messages = all();
  const end = redoes && hasReplyToRedo() ? messages.findLastIndex((each) => each.isReply) : -1;
  return messages.slice(0, end < 0 ? undefined : end).filter((each) => !each.isBlank);
}

/** Whether the conversation ends with a reply that nothing answers yet. */
export function needsMessage() {
  return messagesToSend({ redoes: false }).at(-1)?.isReply ?? false;
}

/** Whether there is a last reply, with nothing typed after it that a redo would lose. */
export function hasReplyToRedo() {
  const last = all().findLast((each) => each.isReply || each.text.value);
  return last?.isReply ?? false;
}

/** Add an empty reply after `previous`, in place of whatever follows it. */
export function openReply(previous) {
  const replaced = all().slice(all().indexOf(previous) + 1);
  const hadFocus = list.contains(document.activeElement);
  const message = insert({ role: "assistant" });
  message.setStreaming(true);
  for (const each of replaced) each.node.remove();
  if (hadFocus && !list.contains(document.activeElement)) $("#run").focus();
  list.scrollTop = list.scrollHeight;
  return {
    show: (...reply) => followingTheEnd(() => message.showReply(...reply)),
    /** Keep the reply and make room for its answer, or else put back what it replaced. */
    settle(keeps) {
      message.setStreaming(false);
      if (keeps && !message.isBlank) followingTheEnd(() => addAnswers(message));
      else message.node.replaceWith(...replaced.map(({ node }) => node));
    },
  };
}

/** Add a field for each call's result, or else for the user's next message. */
function addAnswers(reply) {
  if (!reply.node.isConnected) return;
  const answers = (reply.read().tool_calls ?? []).map((call) => {
    const result = insert({ role: "tool", tool_call_id: call.id });
    result.text.placeholder = `The result of ${call.function.name}`;
    return result;
  });
  reply.node.after(...answers.map(({ node }) => node));
  if (!reply.node.nextSibling) answers.push(insert({ role: "user" }));
  // The focus is not taken from someone who is reading tokens or changing a setting.
  const isIdle = document.activeElement.matches("body, #run, #stop, #redo, #messages textarea");
  const isTyping = all().at(-1).node.contains(document.activeElement);
  if (isIdle && !isTyping) answers[0]?.text.focus({ preventScroll: true });
}

/** Make a change, and keep the list's end in view unless the user has scrolled away. */
function followingTheEnd(change) {
  const wasAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 8;
  change();
  if (wasAtEnd) list.scrollTop = list.scrollHeight;
}

function all() {
  return [...list.children].map((node) => byNode.get(node));
}

function insert(fields) {
  const message = new Message(fields, () => {
    message.node.remove();
    $("#add-message").focus();
    list.dispatchEvent(new Event("input", { bubbles: true }));
  });
  byNode.set(message.node, message);
  list.append(message.node);
  return message;
}

$("#model").addEventListener("change", () => all().forEach((each) => each.refresh()));
insert({ role: "user", content: "Why is the sky blue? Answer in one sentence." });
