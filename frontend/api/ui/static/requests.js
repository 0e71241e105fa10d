// Between the form with its turns, and OpenAI's requests and chunks.

const NUMBERS = ["max_tokens", "temperature", "top_p", "top_k", "repetition_penalty"];

// The body is text, since a seed may be too large for a number.
export function buildRequest(fields, model, earlier, prompt) {
  const given = NUMBERS.filter((name) => fields[name].value !== "");
  const settings = Object.fromEntries(given.map((name) => [name, fields[name].valueAsNumber]));
  Object.assign(settings, { model: model?.name, stream: true, stop: fields.stop.value || undefined });
  const query = model?.version ? `?${new URLSearchParams({ model_name: model.name, model_version: model.version })}` : "";
  const alternatives = fields.alternatives.valueAsNumber || 0;
  const seed = fields.seed.validity.valid && fields.seed.value.trim() ? `,"seed":${BigInt(fields.seed.value)}` : "";
  const request = (path, body) => ({ path: path + query, body: `${JSON.stringify(body).slice(0, -1)}${seed}}` });
  if (fields.mode.value === "completion") return request("v1/completions", { prompt, ...settings, logprobs: alternatives });
  const messages = [...(fields.system.value ? [{ role: "system", content: fields.system.value }] : []), ...asMessages(earlier, prompt)];
  const tools = readTools(fields.tools.value);
  return request("v1/chat/completions", { messages, tools, ...settings, logprobs: true, top_logprobs: alternatives });
}

function readTools(text) {
  try {
    return text.trim() ? JSON.parse(text) : undefined;
  } catch (error) {
    throw new Error(`Write the tools as a JSON array, as OpenAI's API takes them. ${error.message}`);
  }
}

function callsOf(turn) {
  const calls = [];
  for (const { index, id, function: part } of turn?.tokens.flatMap((token) => token.calls) ?? []) {
    calls[index] ??= { id, type: "function", function: { name: part.name, arguments: "" } };
    calls[index].function.arguments += part.arguments ?? "";
  }
  return turn?.reason === "tool_calls" ? calls : [];
}

// What follows calls is their result.
function asMessages(turns, prompt) {
  const said = (content, before) => {
    const results = callsOf(before).map(({ id }) => ({ role: "tool", tool_call_id: id, content }));
    return results.length ? results : [{ role: "user", content }];
  };
  const answer = (turn) => ({
    role: "assistant",
    content: turn.tokens.map((token) => token.text).join(""),
    ...(callsOf(turn).length && { tool_calls: callsOf(turn) }),
  });
  return [...turns.flatMap((turn, at) => [...said(turn.prompt, turns[at - 1]), answer(turn)]), ...said(prompt, turns.at(-1))];
}

// A chunk of either API. A chat's first one holds no token.
export function readToken({ text, delta, logprobs }) {
  if (!delta) {
    const [piece, logprob, top] = ["tokens", "token_logprobs", "top_logprobs"].map((name) => logprobs[name][0]);
    return { piece, logprob, rivals: Object.entries(top), text, calls: [] };
  }
  const entry = logprobs?.content[0];
  const rivals = entry?.top_logprobs.map((each) => [each.token, each.logprob]);
  const said = { text: delta.content ?? "", thought: delta.reasoning_content ?? delta.reasoning, calls: delta.tool_calls ?? [] };
  return entry && { piece: entry.token, logprob: entry.logprob, rivals, ...said };
}
