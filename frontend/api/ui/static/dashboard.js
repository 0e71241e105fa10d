// Draws one model's batch from the states that are polled.

const WINDOW_SECONDS = 30;
const RATE_SECONDS = 1;
const FEWEST_LANES = 8;
const GOLDEN_ANGLE = 137.5; // so that requests that follow each other differ in hue

const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

export class Dashboard {
  #samples = []; // {time, tokens, rate}
  #bars = new Map(); // by worker and request: {lane, start, end, isRunning, rect}

  constructor(title) {
    this.title = title;
    byId("slots").replaceChildren();
  }

  update(time, model) {
    const last = this.#samples.at(-1);
    if (last && (time < last.time || model.tokens < last.tokens)) this.#samples = []; // a restart or a reload
    this.#drawSlots(time, Math.max(this.#samples.at(-1)?.time ?? time, time - RATE_SECONDS), model.workers);
    this.#drawRates(time, model.tokens);
    showFigures(model);
    showWorkers(model);
  }

  // The server's positions shift whenever a request leaves. Here a request keeps the lane in which it began.
  #drawSlots(time, previousTime, workers) {
    const slots = new Map(workers.flatMap((worker) => worker.slots.map((slot) => [`${worker.id} ${slot.id}`, slot])));
    for (const [key, bar] of this.#bars) {
      bar.isRunning = slots.has(key);
      if (Math.abs(time - bar.end) > WINDOW_SECONDS) {
        bar.rect.remove();
        this.#bars.delete(key);
      }
    }
    for (const [key, slot] of slots) {
      const bar = this.#bars.get(key) ?? this.#addBar(key, slot, previousTime);
      bar.end = time;
      bar.rect.classList.toggle("paused", slot.is_paused);
      bar.rect.firstChild.textContent = `Request ${slot.id}: ${slot.tokens} tokens`;
    }
    let lanes = FEWEST_LANES;
    for (const { lane, start, end, isRunning, rect } of this.#bars.values()) {
      setAttributes(rect, { x: start - time + WINDOW_SECONDS, width: Math.max(0.05, end - start - 0.08) });
      rect.classList.toggle("running", isRunning);
      lanes = Math.max(lanes, lane + 1);
    }
    byId("slots").setAttribute("viewBox", `0 0 ${WINDOW_SECONDS} ${lanes}`);
  }

  #addBar(key, slot, start) {
    const taken = new Set([...this.#bars.values()].filter((bar) => bar.isRunning).map((bar) => bar.lane));
    let lane = 0;
    while (taken.has(lane)) lane++;
    const create = (name) => document.createElementNS(byId("slots").namespaceURI, name);
    const rect = byId("slots").appendChild(create("rect"));
    rect.append(create("title"));
    setAttributes(rect, { y: lane + 0.15, height: 0.7, fill: `oklch(68% 0.12 ${(slot.id * GOLDEN_ANGLE) % 360})` });
    this.#bars.set(key, { lane, start, isRunning: true, rect });
    return this.#bars.get(key);
  }

  #drawRates(time, tokens) {
    const earlier = this.#samples.findLast((sample) => time - sample.time >= RATE_SECONDS) ?? this.#samples[0];
    const rate = earlier && time > earlier.time ? (tokens - earlier.tokens) / (time - earlier.time) : 0;
    this.#samples = [...this.#samples.filter((sample) => time - sample.time <= WINDOW_SECONDS), { time, tokens, rate }];
    const peak = Math.max(...this.#samples.map((sample) => sample.rate));
    const outline = this.#samples.map((sample) => `${sample.time - time},${-sample.rate / (peak || 1)}`);
    byId("rates").setAttribute("viewBox", `${-WINDOW_SECONDS} -1.1 ${WINDOW_SECONDS} 1.1`);
    byId("rates").firstChild.setAttribute("points", `${this.#samples[0].time - time},0 ${outline.join(" ")} 0,0`);
    byId("rate").textContent = rate.toFixed(0);
    byId("peak").textContent = `peak ${peak.toFixed(0)}`;
  }
}

export function showUnknown() {
  for (const id of ["rate", "running", "queued", "kv"]) byId(id).textContent = "?";
  for (const rect of byId("slots").children) rect.classList.remove("running");
  const rows = byId("workers").children;
  for (const { childNodes } of rows) {
    Object.assign(childNodes[1], { textContent: "unknown", className: "badge" });
    childNodes[2].textContent = "";
  }
}

function showFigures({ workers, queued }) {
  const usages = workers.map((worker) => worker.kv_usage).filter((usage) => usage !== null);
  const [running, capacity] = ["running", "capacity"].map((name) => sum(workers.map((worker) => worker[name])));
  byId("running").textContent = `${running} / ${capacity}`;
  byId("queued").textContent = queued;
  byId("kv").textContent = usages.length ? `${((100 * sum(usages)) / usages.length).toFixed(1)}%` : "none";
}

function showWorkers({ workers, crashes }) {
  const rows = workers.map(({ id, status, running }) => {
    const [row, badge] = ["li", "span"].map((name) => document.createElement(name));
    Object.assign(badge, { textContent: status, className: status === "up" ? "badge good" : "badge" });
    row.append(`Worker ${id}`, badge, `${running} running`);
    return row;
  });
  byId("workers").replaceChildren(...rows);
  byId("crashes").textContent = `${crashes} ${crashes === 1 ? "crash" : "crashes"}`;
}
