// Completes, streams and calls a tool with the stock SDK, and prints what it got as JSON.
import OpenAI from "openai";

const [baseURL, tools] = [process.argv[2], JSON.parse(process.argv[3])];
const { chat, responses } = new OpenAI({ baseURL, apiKey: "unused", maxRetries: 0 });
const { completions } = chat;
const ask = (content) => ({ model: "tools", temperature: 0, messages: [{ role: "user", content }] });

const capital = { ...ask("What is the capital of France?"), max_tokens: 16 };
const whole = (await completions.create(capital)).choices[0].message.content;
const streamed = await completions.stream(capital).finalContent();

const weather = { ...ask("What is the weather in Rome?"), tools, max_tokens: 80 };
const tool_choice = { type: "function", function: { name: "weather" } };
const asked = { ...weather, tool_choice, return_token_ids: true };
const message = await completions.stream(asked).finalMessage();
const [call] = message.tool_calls;
weather.messages.push(message, { role: "tool", tool_call_id: call.id, content: "Sunny" });
const next = await completions.create({ ...weather, max_tokens: 4, return_token_ids: true });
const after = next.choices[0].message.content;
const keptIds = String(next.prompt_token_ids).includes(String(message.all_token_ids));

const { messages: input, ...settings } = capital;
const stream = responses.stream({ ...settings, input });
let deltas = "";
stream.on("response.output_text.delta", (event) => (deltas += event.delta));
const response = (await stream.finalResponse()).output[0].content[0].text;

const got = { whole, streamed, call: call.function, after, keptIds, deltas, response };
console.log(JSON.stringify(got));
