// The panel of settings. The API key stays in its field, and is stored nowhere.

import { byId } from "./dom.js";

const form = byId("settings");
const fields = form.elements;

function open(is) {
  form.hidden = !is;
  byId("toggle").ariaExpanded = is;
}

export function startSettings(onKey) {
  byId("toggle").onclick = () => open(form.hidden);
  form.onsubmit = (event) => event.preventDefault();
  fields.key.onchange = onKey;
}

export function askForKey() {
  open(true);
  fields.key.focus();
}

// Null, with the field at fault shown, if one is not valid.
export function readSettings() {
  if (!form.checkValidity()) open(true);
  if (!form.reportValidity()) return null;
  const sampling = { max_tokens: fields.tokens.valueAsNumber, temperature: fields.temperature.valueAsNumber };
  return { key: fields.key.value.trim(), detail: fields.detail.value, sampling };
}
