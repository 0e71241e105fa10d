// Polls the server's state, and keeps the model picker and the key form in step with it.

import { Dashboard, showUnknown } from "./dashboard.js";
import { clearError, offer } from "./playground.js";
import { call, explain, hasKey, setKey } from "./server.js";

const POLL_MS = 200;
const RETRY_MS = 1000;
const PATIENCE_MS = 5000;

const [picker, status, unlock] = ["model", "status", "unlock"].map((id) => document.getElementById(id));
let dashboard;
let instance; // of the server, which is new after a restart

const titleOf = (model) => (model.version ? `${model.name}:${model.version}` : model.name);

function showStatus(text) {
  if (status.textContent !== text) status.textContent = text;
  status.classList.toggle("good", text === "Healthy");
}

function pick(models) {
  const titles = models.map(titleOf);
  if (JSON.stringify(titles) !== JSON.stringify([...picker.options].map((option) => option.value))) {
    const kept = titles.includes(picker.value) ? picker.value : titles[models.findIndex((model) => model.generates)];
    picker.replaceChildren(...titles.map((title) => new Option(title, title, false, title === kept)));
  }
  return models[picker.selectedIndex];
}

function show({ time, models, started_at: startedAt, is_draining: isDraining }) {
  const model = pick(models);
  if (startedAt !== instance || ["Unreachable", "Locked"].includes(status.textContent)) clearError();
  if (startedAt !== instance) dashboard = undefined;
  instance = startedAt;
  unlock.hidden = true;
  showStatus(isDraining ? "Draining" : (model?.status ?? "No model"));
  offer(model);
  if (!model) return showUnknown();
  if (dashboard?.title !== titleOf(model)) dashboard = new Dashboard(titleOf(model));
  dashboard.update(time, model);
}

function showFailure(error) {
  const isLocked = [401, 403].includes(error.status);
  showStatus(isLocked ? "Locked" : "Unreachable");
  showUnknown();
  if (!isLocked) return;
  document.getElementById("key-error").textContent = hasKey() ? explain(error) : "";
  if (!unlock.hidden) return;
  unlock.hidden = false;
  document.getElementById("key").focus();
}

async function refresh() {
  try {
    if (!document.hidden) show(await (await call("ui/state", undefined, AbortSignal.timeout(PATIENCE_MS))).json());
    return POLL_MS;
  } catch (error) {
    showFailure(error);
    return RETRY_MS;
  }
}

async function poll() {
  setTimeout(poll, await refresh());
}

unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(document.getElementById("key").value);
  unlock.reset();
  document.querySelector("[name=prompt]").focus();
  unlock.hidden = true;
  refresh();
});

poll();
