// Calls to the server. The key stays in this tab, and never enters a URL.

const KEY = "rollserve-api-key";

export const hasKey = () => Boolean(sessionStorage.getItem(KEY));
export const setKey = (key) => sessionStorage.setItem(KEY, key.trim());

// Relative, so the page also works under a proxy's prefix.
const addressOf = (path) => new URL(path, location.href).href;

export async function call(path, body, signal) {
  // A header holds bytes, and the server compares the key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem(KEY) ?? ""));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const method = body ? "POST" : "GET";
  const reply = await fetch(addressOf(path), { method, headers, signal, body: body && JSON.stringify(body) });
  if (reply.ok) return reply;
  const detail = await reply.json().catch(() => null);
  throw Object.assign(new Error(detail?.error?.message ?? `Status ${reply.status}`), { status: reply.status });
}

export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The stream ended early");
}

// The command names the key's variable, so it can be shared.
export function asCurl(path, body) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl -N ${quote(addressOf(path))}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey() ? ['-H "Authorization: Bearer $ROLLSERVE_API_KEY"'] : []),
    `-d ${quote(JSON.stringify(body))}`,
  ].join(" \\\n  ");
}
