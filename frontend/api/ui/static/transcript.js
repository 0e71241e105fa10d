// Shows a conversation's turns and their tokens. Text only ever enters the page as text nodes.
// A turn is {prompt, isChat, tokens, note}. A token is {piece, logprob, rivals, text, thought, calls}: its own piece
// and chances, and then what the reply grew by with it.

const transcript = document.getElementById("transcript");
const STEPS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

function append(parent, name, className, textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(name), { className, textContent }));
}

function followingEnd(change) {
  const isAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

function showChances({ piece, logprob, rivals }) {
  const chance = (text, value) => `${JSON.stringify(text)} ${(100 * Math.exp(value)).toFixed(1)}%`;
  const likeliest = rivals.toSorted((one, other) => other[1] - one[1]).map((rival) => chance(...rival));
  document.getElementById("alternatives").textContent = `Picked ${chance(piece, logprob)}\n${likeliest.join("   ")}`;
}

export class TurnView {
  #answer;
  #note;
  #thought;
  #calls = [];
  #held = []; // tokens whose text has not come yet, with their elements

  constructor(turn) {
    if (turn.isChat) append(transcript, "p", "user", turn.prompt);
    this.#answer = append(transcript, "div", "answer");
    if (!turn.isChat) append(this.#answer, "span", "prompt", turn.prompt);
    this.#note = append(transcript, "p", "note", turn.note);
    for (const token of turn.tokens) this.#add(token);
    transcript.scrollTop = transcript.scrollHeight;
  }

  add(token) {
    followingEnd(() => this.#add(token));
  }

  say(note) {
    followingEnd(() => (this.#note.textContent = note));
  }

  #add(token) {
    if (token.thought) append((this.#thought ??= this.#addThought()), "span", "", token.thought);
    for (const { index, function: part } of token.calls) {
      (this.#calls[index] ??= append(this.#answer, "pre", "call", `${part.name} `)).append(part.arguments ?? "");
    }
    if (token.thought || token.calls.length) this.#held = [];
    if (token.text || !(token.thought || token.calls.length)) this.#addText(token);
  }

  #addThought() {
    const details = Object.assign(append(this.#answer, "details", "thought"), { open: true });
    append(details, "summary", "", "Thought");
    return details;
  }

  // A stop string holds text back, and then it comes at once. Each token gets its own part of that.
  #addText(token) {
    const span = append(this.#answer, "span", "token");
    span.tabIndex = this.#answer.querySelector(".token[tabindex='0']") ? -1 : 0;
    span.style.setProperty("--doubt", 1 - Math.exp(token.logprob));
    for (const event of ["pointerenter", "focus"]) span.addEventListener(event, () => showChances(token));
    if (!token.text) return this.#held.push([token, span]);
    let rest = token.text;
    for (const [{ piece }, element] of this.#held.splice(0)) {
      if (rest.startsWith(piece)) [element.textContent, rest] = [piece, rest.slice(piece.length)];
    }
    span.textContent = rest;
  }
}

export function showTurns(turns) {
  transcript.replaceChildren();
  for (const turn of turns) new TurnView(turn);
}

// Tab reaches one token of each answer, and the arrows reach the others.
transcript.addEventListener("keydown", (event) => {
  if (!(event.key in STEPS && event.target.matches(".token"))) return;
  event.preventDefault();
  const tokens = [...event.target.parentElement.querySelectorAll(".token")];
  const next = tokens[Math.max(0, Math.min(tokens.length - 1, tokens.indexOf(event.target) + STEPS[event.key]))];
  event.target.tabIndex = -1;
  next.tabIndex = 0;
  next.focus();
});
