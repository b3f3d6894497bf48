// Copies a request as a curl command or a Python program. These read the API key from the environment.

import { element, styled } from "./dom.js";

const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;

// The body comes on standard input, because an image is longer than an argument may be.
export function asCurl(api, request, keyed) {
  return [
    `curl -sS ${quoted(`${api}/chat/completions`)} \\`,
    "  -H 'Content-Type: application/json' \\",
    ...(keyed ? ['  -H "Authorization: Bearer $CHIASM_API_KEY" \\'] : []),
    "  --data-binary @- <<'JSON'",
    JSON.stringify(request, null, 2),
    "JSON\n",
  ].join("\n");
}

// A request holds only strings, numbers, lists and objects, whose JSON is Python too.
export function asPython(api, request, keyed) {
  const literal = (value) => JSON.stringify(value, null, 4).replaceAll("\n", "\n    ");
  return [
    ...(keyed ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(api)}, api_key=${keyed ? 'os.environ["CHIASM_API_KEY"]' : '"none"'})`,
    "reply = client.chat.completions.create(",
    ...Object.entries(request).map(([name, value]) => `    ${name}=${literal(value)},`),
    ")",
    "print(reply.choices[0].message.content)\n",
  ].join("\n");
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page on plain HTTP, such as one opened from a phone, has no Clipboard API.
  const focused = document.activeElement;
  const holder = styled("textarea", "offstage", text);
  document.body.append(holder);
  holder.select();
  const copied = document.execCommand("copy");
  holder.remove();
  focused.focus();
  if (!copied) throw new Error("refused");
}

export function copyButton(label, makeText) {
  const button = element("button", { type: "button" }, label);
  button.onclick = async () => {
    button.textContent = await copy(makeText()).then(
      () => "Copied",
      () => "The browser refused",
    );
    setTimeout(() => (button.textContent = label), 1500);
  };
  return button;
}
