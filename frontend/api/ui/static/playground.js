// Sends a chat or a completion and shows its tokens. Text only ever enters the page as text nodes.

import { asCurl, call, events } from "./server.js";

const NUMBERS = ["max_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed"];

const byId = (id) => document.getElementById(id);
const form = byId("playground");
const fields = form.elements;
let model; // as in /ui/state
let history = []; // the chat so far
let lastRequest;
let running; // an AbortController, while a reply streams

export function offer(picked) {
  model = picked;
  byId("send").disabled = Boolean(running) || !model?.generates;
  fields.mode[0].disabled = Boolean(model?.generates && !model.chats);
  if (fields.mode[0].disabled) fields.mode.value = "completion";
}

function buildRequest() {
  const given = NUMBERS.filter((name) => fields[name].value !== "");
  const body = Object.fromEntries(given.map((name) => [name, fields[name].valueAsNumber]));
  Object.assign(body, { model: model?.name, stream: true, stop: fields.stop.value || undefined });
  const query = model?.version ? `?${new URLSearchParams({ model_name: model.name, model_version: model.version })}` : "";
  const alternatives = fields.alternatives.valueAsNumber || 0;
  if (fields.mode.value === "completion") {
    return { path: `v1/completions${query}`, body: { prompt: fields.prompt.value, ...body, logprobs: alternatives } };
  }
  const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
  const messages = [...system, ...history, { role: "user", content: fields.prompt.value }];
  return { path: `v1/chat/completions${query}`, body: { messages, ...body, logprobs: true, top_logprobs: alternatives } };
}

// A chunk of either API, as {text, logprob, rivals}. A chat's first chunk holds no token.
function readToken({ text, delta, logprobs }) {
  if (!delta) return { text, logprob: logprobs.token_logprobs[0], rivals: Object.entries(logprobs.top_logprobs[0]) };
  const entry = logprobs?.content[0];
  const rivals = entry?.top_logprobs.map((each) => [each.token, each.logprob]);
  return entry && { text: delta.content ?? "", logprob: entry.logprob, rivals };
}

function append(parent, name, className, textContent = "") {
  const transcript = byId("transcript");
  const isAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  const element = parent.appendChild(Object.assign(document.createElement(name), { className, textContent }));
  if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
  return element;
}

function showToken(answer, { text, logprob, rivals }) {
  const chance = (piece, value) => `${JSON.stringify(piece)} ${(100 * Math.exp(value)).toFixed(1)}%`;
  const span = append(answer, "span", "token", text);
  span.style.setProperty("--doubt", 1 - Math.exp(logprob));
  span.addEventListener("pointerenter", () => {
    const likeliest = rivals.toSorted((one, other) => other[1] - one[1]).map((rival) => chance(...rival));
    byId("alternatives").textContent = `Picked ${chance(text, logprob)}\n${likeliest.join("   ")}`;
  });
}

async function stream({ path, body }, answer) {
  const began = performance.now();
  let [count, first] = [0, 0];
  for await (const event of events(await call(path, body, running.signal))) {
    const token = readToken(event.choices[0]);
    if (!token) continue;
    showToken(answer, token);
    first ||= performance.now();
    byId("timing").textContent = `${++count} tokens, the first after ${(first - began).toFixed(0)} ms`;
  }
}

function setRunning(controller) {
  running = controller;
  byId("abort").disabled = !running;
  byId("clear").disabled = Boolean(running);
  offer(model);
}

async function send() {
  const [prompt, isChat] = [fields.prompt.value, fields.mode.value === "chat"];
  lastRequest = buildRequest();
  if (!isChat) clear();
  const question = isChat && append(byId("transcript"), "p", "user", prompt);
  const answer = append(byId("transcript"), "p", "answer");
  if (isChat) fields.prompt.value = "";
  else append(answer, "span", "prompt", prompt);
  byId("error").textContent = "";
  setRunning(new AbortController());
  try {
    await stream(lastRequest, answer);
  } catch (error) {
    if (error.name !== "AbortError") byId("error").textContent = error.message;
  }
  setRunning(null);
  if (isChat && answer.hasChildNodes()) {
    history.push({ role: "user", content: prompt }, { role: "assistant", content: answer.textContent });
  } else if (isChat) {
    question.remove();
    answer.remove();
    fields.prompt.value ||= prompt; // it got no answer, so it is there to send again
  }
}

function clear() {
  history = [];
  for (const id of ["transcript", "error", "timing"]) byId(id).replaceChildren();
  byId("curl").hidden = true;
}

// It is shown as well, since a page that is not served over HTTPS or from localhost has no clipboard.
function copyAsCurl() {
  const { path, body } = (!fields.prompt.value && lastRequest) || buildRequest();
  Object.assign(byId("curl"), { textContent: asCurl(path, body), hidden: false });
  getSelection().selectAllChildren(byId("curl"));
  navigator.clipboard?.writeText(byId("curl").textContent);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
fields.prompt.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("send").click();
});
for (const radio of fields.mode) {
  radio.addEventListener("change", () => {
    running?.abort();
    clear();
  });
}
byId("abort").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", clear);
byId("copy").addEventListener("click", copyAsCurl);
