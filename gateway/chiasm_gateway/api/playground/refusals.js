// Rewords the server's errors, which name API fields, in terms of the page's controls.

const CONTROLS = { detail: "Detail", num_frames: "Video frames", max_tokens: "Max tokens", temperature: "Temperature" };
const PART = /^messages\[\d+\]\.content\[\d+\]/;

function tooLong(message, files) {
  const [, most, needed] = message.match(/length is (\d+) tokens.*? has ((?:at least )?\d+) and/) ?? [];
  const lower = files.some((file) => file.kind === "video") ? "Detail or Video frames" : "Detail";
  return [
    `This chat is too long for the model${most ? `: it has ${needed} tokens, and the model takes ${most}` : ""}.`,
    files.length ? `Lower ${lower} in Settings, remove a file,` : "Shorten the question,",
    "or start a New chat.",
  ].join(" ");
}

// Rewrites advice about an API field as advice about its control. Drops it if the page has no such control.
function advised(sentence) {
  const control = Object.keys(CONTROLS).find((field) => sentence.includes(`\`${field}\``));
  if (control) return [`Lower ${CONTROLS[control]} in Settings.`];
  return sentence.includes("`") ? [] : [sentence];
}

function reworded(reason) {
  const [cause, ...advice] = reason.split(/(?<=\.) (?=[A-Z])/);
  return [cause, ...advice.flatMap(advised)].join(" ").replace(/\((--[\w-]+)\)/g, "(the server's $1)");
}

// `files` maps each content part's path to its file.
export function explained({ message, param, code, file }, files) {
  if (code === "context_length_exceeded") return tooLong(message, [...files.values()]);
  const reason = reworded(param ? message.replace(`${param}: `, "") : message);
  const control = CONTROLS[param?.split(".").at(-1)];
  const subject = control ? `${control}, in Settings` : (file ?? files.get(param?.match(PART)?.[0]))?.name;
  if (subject) return `${subject}: ${reason}`;
  const advice = code === "request_too_large" ? " Remove a file, or start a New chat." : "";
  return reason[0].toUpperCase() + reason.slice(1) + advice;
}
