// Calls to the gateway. A failure is an Error, with the `status`, `param` and `code` of a refusal.

import { modelField } from "./models.js";

export const API = new URL("v1", document.baseURI).href;

async function call(path, key, options = {}) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(new URL(path, document.baseURI), { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running.");
  });
  if (response.ok) return response;
  const { status } = response;
  const { message, param, code } = (await response.json().catch(() => null))?.error ?? {};
  const advice = key ? "The server refused this API key. Check it" : "This server needs an API key. Enter it";
  const text = status === 401 ? `${advice} in Settings.` : (message ?? `The server answered ${status}.`);
  throw Object.assign(new Error(text), { status, param, code });
}

const posting = (value) => ({ method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(value) });

export async function listModels(key) {
  return (await (await call("v1/models", key)).json()).data;
}

// Returns a thumbnail of each page or frame: its `url`, `width` and `height`, and a frame's `time`.
export async function previews(part, key, signal) {
  const request = { ...modelField(), messages: [{ role: "user", content: [part] }] };
  return (await call("playground/previews", key, { ...posting(request), signal })).json();
}

export async function upload(file, key, signal) {
  const body = new FormData();
  body.append("expires_after[seconds]", 86400); // in case the browser is killed before it deletes the file
  body.append("file", file);
  return (await (await call("v1/files", key, { method: "POST", body, signal })).json()).id;
}

// The request outlives the page, so a failure cannot be reported.
export function deleteUpload(id, key) {
  call(`v1/files/${id}`, key, { method: "DELETE", keepalive: true }).catch(() => {});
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

// Starts a streamed chat completion. Resolves when the first token is ready.
export async function chat(request, key, signal) {
  const streamed = { ...request, stream: true, stream_options: { include_usage: true }, tile_map: true };
  const response = await call("v1/chat/completions", key, { ...posting(streamed), signal });
  return { serverTiming: response.headers.get("Server-Timing") ?? "", chunks: chunksOf(response) };
}
