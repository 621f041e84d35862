// Requests to the server. Paths are relative, so that a proxy may serve it under a prefix.

const KEY = "forebay-key";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

/** A header is bytes, and the server compares them with the key's UTF-8. */
export function setKey(key) {
  sessionStorage.setItem(KEY, String.fromCharCode(...new TextEncoder().encode(key.trim())));
}

async function ask(path, options) {
  const headers = hasKey() ? { authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error("the server cannot be reached");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `the server answered with status ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const status = async () => (await ask("status", { signal: AbortSignal.timeout(10_000) })).json();

/** The chunks of a chat completion. */
export async function* complete(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await ask("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error("the connection was lost before the reply ended");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
