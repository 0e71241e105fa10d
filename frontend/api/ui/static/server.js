// Calls to the server. The key stays in this tab, and never enters a URL.

const KEY = "rollserve-api-key";

const ADVICE = {
  0: "The server cannot be reached. Check that it runs, and send again.",
  400: "Change the message or the settings, and send again.",
  401: "Enter a key that this server knows.",
  403: "Use a key with the right to do this.",
  404: "Choose another model.",
  413: "Shorten the message, or clear the conversation.",
  429: "Wait a little, and send again.",
  503: "Wait a little, and send again.",
};
const OTHER_ADVICE = "Send again. If it fails again, the server's log has the cause.";

export const hasKey = () => Boolean(sessionStorage.getItem(KEY));
export const setKey = (key) => sessionStorage.setItem(KEY, key.trim());

// Relative, so the page also works under a proxy's prefix.
const addressOf = (path) => new URL(path, location.href).href;

function asLost(error) {
  throw error.name === "AbortError" ? error : Object.assign(new Error(), { status: 0 });
}

// The cause, and then what to do.
export function explain({ status, message }) {
  if (status === undefined) return message;
  return `${message && `${message.replace(/\.$/, "")}. `}${ADVICE[status] ?? OTHER_ADVICE}`;
}

export async function call(path, body, signal) {
  // A header holds bytes, and the server compares the key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem(KEY) ?? ""));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const method = body ? "POST" : "GET";
  const reply = await fetch(addressOf(path), { method, headers, signal, body }).catch(asLost);
  if (reply.ok) return reply;
  const detail = await reply.json().catch(() => null);
  throw Object.assign(new Error(detail?.error?.message ?? `Status ${reply.status}`), { status: reply.status });
}

export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(asLost);
  let rest = "";
  for (let piece = await read(); !piece.done; piece = await read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw Object.assign(new Error(event.error.message), { status: 500 });
      yield event;
    }
  }
  asLost(new Error("The stream ended early"));
}

// The command names the key's variable, so it can be shared.
export function asCurl(path, body) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl -N ${quote(addressOf(path))}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey() ? ['-H "Authorization: Bearer $ROLLSERVE_API_KEY"'] : []),
    `-d ${quote(body)}`,
  ].join(" \\\n  ");
}
