// The panel of settings. The API key stays in its field, and is stored nowhere.

import { byId } from "./dom.js";

const form = byId("settings");
const fields = form.elements;

function open(is) {
  form.hidden = !is;
  byId("toggle").ariaExpanded = is;
}

// Enter goes on to the message, so that what is typed next is never taken for more of a key.
export function startSettings(onKey) {
  byId("toggle").onclick = () => open(form.hidden);
  form.onkeydown = (event) => {
    if (event.key !== "Enter" || !event.target.matches("input")) return;
    event.preventDefault();
    byId("text").focus();
  };
  fields.key.onchange = onKey;
}

export function askForKey({ focus = false } = {}) {
  open(true);
  if (focus) fields.key.focus();
}

export function currentSettings() {
  const sampling = { max_tokens: fields.tokens.valueAsNumber, temperature: fields.temperature.valueAsNumber };
  const frames = fields.frames.valueAsNumber || null;
  return { key: fields.key.value.trim(), detail: fields.detail.value, frames, sampling };
}

// Null, with the field at fault shown, if one is not valid.
export function readSettings() {
  if (!form.checkValidity()) open(true);
  return form.reportValidity() ? currentSettings() : null;
}
