// Calls to the gateway. Every failure is an Error whose message is meant for people.

export const API = new URL("v1", document.baseURI).href;

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(API + path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running.");
  });
  if (response.ok) return response;
  const { status } = response;
  const said = (await response.json().catch(() => null))?.error?.message;
  const advice = key ? "The server refused this API key." : "This server needs an API key. Enter it in Settings.";
  throw Object.assign(new Error(status === 401 ? advice : (said ?? `The server answered ${status}.`)), { status });
}

export async function modelName(key) {
  return (await (await call("/models", key)).json()).data[0].id;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke off before the answer was complete.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      const chunk = JSON.parse(line.slice(5));
      if (chunk.error) throw new Error(`The answer broke off: ${chunk.error.message}`);
      yield chunk;
    }
  }
}

// Resolves at the first token.
export async function chat(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true }, tile_map: true });
  const response = await call("/chat/completions", key, { method: "POST", body, signal });
  return { serverTiming: response.headers.get("Server-Timing") ?? "", chunks: chunksOf(response) };
}
