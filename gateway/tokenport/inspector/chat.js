// Runs a turn of the chat. The reply joins the conversation as it streams.

import { generate } from "./generation.js";
import { messagesToSend, openReply } from "./conversation.js";
import { chosenModel } from "./models.js";
import { ofChat } from "./tokens.js";

export async function chat([request], run, options) {
  const sent = messagesToSend(options);
  const reply = openReply(sent.at(-1));
  const model = chosenModel().id;
  const message = { role: "assistant", content: "" };
  const ids = [];
  const onChoice = ({ delta, token_ids: more }) => {
    addDelta(message, delta);
    ids.push(...(more ?? []));
    reply.show(message, ids, model);
  };
  try {
    await withAcceptedIds(request, sent, () => generate(request, run, ofChat, onChoice));
    reply.settle(true);
  } catch (error) {
    // A reply that failed may hold wrong tokens, so only a stopped one is kept.
    reply.settle(run.signal.aborted);
    throw error;
  }
}

/** Send again without any ids that are refused. A stopped reply's may run ahead of its calls. */
async function withAcceptedIds({ body }, sent, send) {
  while (true) {
    try {
      return await send();
    } catch (error) {
      const at = error.code === "token_ids_mismatch" && error.param?.match(/\d+/)?.[0];
      if (!body.messages[at]?.token_ids) throw error;
      delete body.messages[at].token_ids;
      sent[at].dropIds();
    }
  }
}

function addDelta(message, { content, reasoning_content: reasoning, tool_calls: calls }) {
  message.content += content ?? "";
  if (reasoning) message.reasoning_content = (message.reasoning_content ?? "") + reasoning;
  for (const { index, id, function: part } of calls ?? []) {
    message.tool_calls ??= [];
    message.tool_calls[index] ??= { id, type: "function", function: { ...part, arguments: "" } };
    message.tool_calls[index].function.arguments += part.arguments;
  }
}
