// The message being written: its text, and the files that were dropped, pasted or picked.

import { attach } from "./attachment.js";
import { currentFrame } from "./capture.js";
import { byId, element, styled } from "./dom.js";
import { currentSettings } from "./settings.js";

const text = byId("text");
const list = byId("attached");
let files = [];
let reading = Promise.resolve();

function chip(file) {
  const onclick = () => {
    file.release();
    show(files.filter((other) => other !== file));
    text.focus();
  };
  const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}`, onclick }, "×");
  const made = element("li", {}, styled("span", "name", file.name), remove);
  file.previews(currentSettings()).then(([first]) => first && made.prepend(element("img", { src: first.url, alt: "" })));
  return made;
}

function show(next) {
  files = next;
  list.replaceChildren(...files.map(chip));
}

export function startComposer(report) {
  const add = (chosen) => {
    for (const file of chosen) {
      reading = reading.then(() => attach(file)).then((made) => show([...files, made]), report);
    }
    text.focus();
  };
  const dragging = (is) => document.body.classList.toggle("dragging", is);

  byId("pick").onclick = () => byId("picker").click();
  byId("picker").onchange = ({ target }) => {
    add(target.files);
    target.value = ""; // or the same file, changed, could not be picked again
  };
  document.addEventListener("paste", (event) => {
    // Copied spreadsheet cells arrive both as text and as an image. The text is what the user wants.
    if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
    event.preventDefault();
    add(event.clipboardData.files);
  });
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    dragging(true);
  });
  document.addEventListener("dragleave", (event) => event.relatedTarget || dragging(false));
  document.addEventListener("drop", (event) => {
    dragging(false);
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    add(event.dataTransfer.files);
  });
  text.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    text.form.requestSubmit();
  };
}

export const isEmpty = () => !text.value && !files.length;

// Returns the draft and empties the composer, once its files are read. Returns null if there is nothing to send.
export async function takeDraft() {
  await reading;
  const draft = { text: text.value.trim(), files: [...files, ...currentFrame()] };
  if (!draft.text && !draft.files.length) return null;
  text.value = "";
  show([]);
  return draft;
}

// Puts a draft back, selected, before whatever has been typed since. A shared screen's frame is captured anew.
export function restoreDraft(draft) {
  if (!text.value.startsWith(draft.text)) text.value = [draft.text, text.value].filter(Boolean).join("\n");
  show([...new Set([...draft.files.filter((file) => !file.live), ...files])]);
  text.focus();
  text.setSelectionRange(0, draft.text.length);
}
