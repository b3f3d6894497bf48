// The message being written: its text, and the files that were dropped, pasted or picked.

import { byId, element, styled } from "./dom.js";

const MOST_BYTES = 256 * 2 ** 20; // a browser's strings end not far above this, in base64

const text = byId("text");
const list = byId("attached");
let files = []; // of { name, url, pdf }
let reading = Promise.resolve();

function read(file) {
  return new Promise((resolve, reject) => {
    if (file.size > MOST_BYTES) return reject(new Error(`${file.name} is too large for the playground.`));
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result, pdf: file.type === "application/pdf" });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Is it a folder?`));
    reader.readAsDataURL(file);
  });
}

function chip(file) {
  const onclick = () => {
    show(files.filter((other) => other !== file));
    text.focus();
  };
  const preview = element("img", { src: file.url, alt: "", onerror: () => preview.remove() });
  const remove = element("button", { type: "button", ariaLabel: `Remove ${file.name}`, onclick }, "×");
  return element("li", {}, preview, styled("span", "name", file.name), remove);
}

function show(next) {
  files = next;
  list.replaceChildren(...files.map(chip));
}

export function startComposer(report) {
  const add = (chosen) => {
    for (const file of chosen) {
      reading = reading.then(() => read(file)).then((made) => show([...files, made]), report);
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
    // A spreadsheet's cells come as text and as a picture of it.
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

// Empties the composer, once its files are read. Null if there is nothing to send.
export async function takeDraft() {
  await reading;
  const draft = { text: text.value.trim(), files };
  text.value = "";
  show([]);
  return draft.text || draft.files.length ? draft : null;
}

export function restoreDraft(draft) {
  text.value = [draft.text, text.value].filter(Boolean).join("\n");
  show([...draft.files, ...files]);
}
