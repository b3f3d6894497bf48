// The panel of settings. The API key stays in its field, and is stored nowhere.

import { byId } from "./dom.js";

const form = byId("settings");
const fields = form.elements;

function open(is) {
  form.hidden = !is;
  byId("toggle").ariaExpanded = is;
}

// `checkKey` resolves to whether the server accepts the API key. Enter moves the focus on to the message only
// then, since what is typed after a wrong key is another key, and must not be sent as a question.
export function startSettings(checkKey) {
  byId("toggle").onclick = () => open(form.hidden);
  form.onkeydown = async (event) => {
    if (event.key !== "Enter" || !event.target.matches("input")) return;
    event.preventDefault();
    if (event.target !== fields.key || (await checkKey())) byId("text").focus();
  };
  fields.key.onchange = checkKey;
}

export function askForKey() {
  open(true);
  fields.key.focus();
  fields.key.select();
}

export function closeSettingsOnSmallScreens() {
  if (matchMedia("(max-width: 40rem), (max-height: 30rem)").matches) open(false);
}

export function currentSettings() {
  const sampling = { max_tokens: fields.tokens.valueAsNumber, temperature: fields.temperature.valueAsNumber };
  const frames = fields.frames.valueAsNumber || null;
  return { key: fields.key.value.trim(), detail: fields.detail.value, frames, sampling };
}

// Returns the settings. If a field is not valid, shows it and returns null.
export function readSettings() {
  if (!form.checkValidity()) open(true);
  return form.reportValidity() ? currentSettings() : null;
}
