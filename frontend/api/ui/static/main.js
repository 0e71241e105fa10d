// Polls the server's state, and keeps the model picker and the key form in step with it.

import { Dashboard } from "./dashboard.js";
import { offer } from "./playground.js";
import { call, hasKey, setKey } from "./server.js";

const POLL_MS = 200;
const RETRY_MS = 1000;
const PATIENCE_MS = 5000;

const [picker, status, unlock] = ["model", "status", "unlock"].map((id) => document.getElementById(id));
let dashboard;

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

function show({ time, models }) {
  const model = pick(models);
  showStatus(model?.status ?? "No model");
  offer(model);
  if (!model) return;
  if (dashboard?.title !== titleOf(model)) dashboard = new Dashboard(titleOf(model));
  dashboard.update(time, model);
}

async function poll() {
  try {
    if (!document.hidden) show(await (await call("ui/state", undefined, AbortSignal.timeout(PATIENCE_MS))).json());
    setTimeout(poll, POLL_MS);
  } catch (error) {
    showStatus(error.status === 401 ? "Locked" : "Unreachable");
    if (error.status !== 401) return setTimeout(poll, RETRY_MS);
    document.getElementById("key-error").textContent = hasKey() ? error.message : "";
    unlock.hidden = false;
  }
}

unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(document.getElementById("key").value);
  unlock.reset();
  unlock.hidden = true;
  poll();
});

poll();
