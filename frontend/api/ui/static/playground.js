// Sends a chat or a completion. Each mode's turns stay in this tab, also through a reload.

import { buildRequest, readToken } from "./requests.js";
import { asCurl, call, events, explain } from "./server.js";
import { showTurns, TurnView } from "./transcript.js";

const SAVED = "rollserve-playground-1";
const NOTES = { length: "The answer ends at the token limit.", tool_calls: "Send the tool's result as the next message." };

const byId = (id) => document.getElementById(id);
const form = byId("playground");
const fields = form.elements;
const saved = JSON.parse(sessionStorage.getItem(SAVED)) ?? { mode: "chat", chat: [], completion: [] };
let model; // as in /ui/state
let running; // {controller, turn, view}, while a reply streams

export function offer(picked) {
  model = picked;
  byId("send").disabled = Boolean(running) || !model?.generates;
  fields.mode[0].disabled = Boolean(model?.generates && !model.chats);
  if (fields.mode[0].disabled && saved.mode === "chat") setMode("completion");
  if (running && !running.turn.tokens.length) running.view.say(model?.queued ? "Waiting in the queue…" : "Waiting for the first token…");
}

export const clearError = () => byId("error").replaceChildren();

function save() {
  try {
    sessionStorage.setItem(SAVED, JSON.stringify(saved));
  } catch {
    sessionStorage.removeItem(SAVED); // it is too long, and an older state would mislead
  }
}

function setMode(mode) {
  running?.controller.abort();
  fields.mode.value = saved.mode = mode;
  showTurns(saved[mode]);
  save();
}

function setRunning(news) {
  running = news;
  byId("abort").disabled = !running;
  byId("clear").disabled = Boolean(running);
  offer(model);
}

async function stream({ path, body }, { controller, turn, view }) {
  const began = performance.now();
  let first = 0;
  for await (const { choices } of events(await call(path, body, controller.signal))) {
    const token = readToken(choices[0]);
    turn.reason = choices[0].finish_reason;
    if (!token) continue;
    if (turn.tokens.push(token) === 1) view.say("");
    view.add(token);
    first ||= performance.now();
    byId("timing").textContent = `${turn.tokens.length} tokens, the first after ${(first - began).toFixed(0)} ms`;
  }
}

async function send() {
  const { mode } = saved;
  const turn = { prompt: fields.prompt.value, isChat: mode === "chat", tokens: [], note: "" };
  const request = buildRequest(fields, model, saved[mode], turn.prompt);
  clearError();
  if (turn.isChat) fields.prompt.value = "";
  else showTurns((saved.completion = []));
  saved[mode].push(turn);
  fields.prompt.focus(); // a button that is disabled loses it
  setRunning({ controller: new AbortController(), turn, view: new TurnView(turn) });
  try {
    await stream(request, running);
  } finally {
    running.view.say((turn.note = NOTES[turn.reason] ?? ""));
    setRunning(null);
    if (!turn.tokens.length) {
      saved[mode].pop();
      showTurns(saved[saved.mode]);
      fields.prompt.value ||= turn.prompt; // it got no answer, so it is there to send again
    }
    save();
  }
}

function clear() {
  showTurns((saved[saved.mode] = []));
  for (const id of ["error", "timing"]) byId(id).replaceChildren();
  byId("curl").hidden = true;
  save();
}

// With an empty box it is the last prompt, under the present settings.
// It is shown as well, since a page that is not served over HTTPS or from localhost has no clipboard.
async function copyAsCurl() {
  const turns = [...saved[saved.mode]];
  const prompt = fields.prompt.value || (turns.pop()?.prompt ?? "");
  const { path, body } = buildRequest(fields, model, turns, prompt);
  Object.assign(byId("curl"), { textContent: asCurl(path, body), hidden: false });
  getSelection().selectAllChildren(byId("curl"));
  navigator.clipboard?.writeText(byId("curl").textContent);
}

function showError(error) {
  if (error.name !== "AbortError") byId("error").textContent = explain(error);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  send().catch(showError);
});
fields.prompt.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("send").click();
});
for (const radio of fields.mode) radio.addEventListener("change", () => setMode(radio.value));
byId("abort").addEventListener("click", () => {
  running?.controller.abort();
  fields.prompt.focus();
});
byId("clear").addEventListener("click", clear);
byId("copy").addEventListener("click", () => copyAsCurl().catch(showError));
addEventListener("pagehide", save);
setMode(saved.mode);
