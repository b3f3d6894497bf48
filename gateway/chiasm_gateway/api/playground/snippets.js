// A request as a program to run elsewhere. The API key is named, never spelled out.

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
