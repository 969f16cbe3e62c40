// Streams a completion or a chat's reply into a result, with its totals above its tokens.

import { element, facts } from "./dom.js";
import { stream } from "./gateway.js";
import { totals } from "./numbers.js";
import { Strip } from "./strip.js";

export async function generate(request, { result, signal, say }, readTokens, onChoice) {
  const { prompt, model, logprobs_mode: mode } = request.body;
  const strip = new Strip("Sampled tokens", prompt);
  const summary = element("div");
  const summarise = (more) => {
    const about = { Logprobs: mode ?? "none on this engine", Model: model, ...more };
    summary.replaceChildren(facts({ ...totals(strip.tokens), ...about }));
  };
  let last = null;
  say("Waiting for the first token");
  try {
    for await (const chunk of stream(request, { signal })) {
      signal.throwIfAborted();
      if (!last) {
        result.append(summary, strip.node);
        say("Generating");
      }
      [last] = chunk.choices;
      if (last.logprobs) strip.add(readTokens(last));
      else if (!mode) strip.node.append(textOf(last));
      summarise();
      onChoice?.(last);
    }
  } catch (error) {
    if (signal.aborted) summarise({ Finish: "stopped by you" });
    else {
      // A failed stream may hold wrong tokens, so it gets no totals.
      summary.remove();
      error.cutsResult = strip.tokens.length > 0 || strip.node.textContent !== (prompt ?? "");
      if (!error.cutsResult) strip.node.remove();
    }
    throw error;
  }
  const { finish_reason: finish, replica, replicas, weight_versions: spans } = last;
  const versions = spans?.map(({ version }) => version) ?? [last.weight_version];
  summarise({
    Finish: finish,
    Replica: (replicas ?? [replica]).join(" → "),
    Version: versions.join(" → "),
  });
  if (replicas) summary.append(element("p", { class: "notice", role: "note" }, moved(replicas)));
}

function textOf({ text, delta }) {
  return text ?? (delta.reasoning_content ?? "") + (delta.content ?? "");
}

function moved([first, ...later]) {
  const route = `from ${first} to ${later.join(", and then to ")}`;
  return `This stream moved ${route}, so its tokens may be from more than one replica.`;
}
