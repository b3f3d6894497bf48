// The playground's entry point. It sends the draft as a chat request, and shows the streamed answer as a turn.

import { API, chat, listModels } from "./api.js";
import { startCapture } from "./capture.js";
import { isEmpty, restoreDraft, startComposer, takeDraft } from "./composer.js";
import { Conversation, messagesOf } from "./conversation.js";
import { byId, element } from "./dom.js";
import { modelField, showAnsweringModel, showModels } from "./models.js";
import { follow } from "./scroll.js";
import { askForKey, closeSettingsOnSmallScreens, currentSettings, readSettings, startSettings } from "./settings.js";
import { asCurl, asPython, copyButton } from "./snippets.js";
import { timingBar } from "./timing.js";
import { Turn } from "./turn.js";

const UPLOAD_LIFETIME = "which is deleted when you reload or close this page, start a New chat, or after a day";

let conversation = new Conversation();
let running = null; // the AbortController of the answer that is being written

function report(error) {
  byId("problem").textContent = error?.message ?? "";
}

// Shows the served models. Returns whether the server accepted the API key.
async function findModel() {
  const settings = readSettings();
  if (!settings) return false;
  try {
    showModels(await listModels(settings.key));
    report(null);
    return true;
  } catch (error) {
    if (settings.key !== currentSettings().key) return false; // another key is being typed by now
    report(error);
    if (error.status === 401) askForKey();
    return false;
  }
}

// Builds the chat request.
async function prepare(turn, questions, settings, signal) {
  const files = [...turn.files.values()];
  const waiting = files.find((file) => file.needsUpload);
  if (waiting) turn.status.uploading(waiting);
  const stopped = new Promise((_, reject) => signal.addEventListener("abort", reject));
  const model = modelField();
  const messages = await Promise.race([messagesOf(questions, settings), stopped]);
  const request = { ...model, messages, ...settings.sampling };
  turn.status.waiting(files, settings.detail);
  const snippet = (write) => {
    const uploads = files.filter((file) => file.isUploaded).map((file) => file.name);
    if (uploads.length) turn.note(`The copied request names an upload of ${uploads.join(", ")}, ${UPLOAD_LIFETIME}.`);
    return write(API, { model: byId("model").textContent, ...request }, settings.key);
  };
  const copy = (language, write) => copyButton(`Copy as ${language}`, () => snippet(write));
  turn.addButtons(copy("curl", asCurl), copy("Python", asPython));
  return request;
}

// Shows the answer as it is streamed, and accumulates it in the assistant message `answer`.
async function stream(turn, request, key, signal, answer) {
  const sent = performance.now();
  const { serverTiming, chunks } = await chat(request, key, signal);
  const begun = performance.now();
  turn.status.end();
  try {
    for await (const { model, choices, tile_map, usage } of chunks) {
      const { content: piece, reasoning } = choices[0]?.delta ?? {};
      answer.content += piece ?? "";
      if (reasoning) answer.reasoning = (answer.reasoning ?? "") + reasoning;
      if (model) showAnsweringModel(model);
      if (tile_map) turn.drawTiles(tile_map);
      if (reasoning) turn.appendReasoning(reasoning);
      if (piece) turn.appendAnswer(piece);
      if (choices[0]?.finish_reason === "length") turn.note("Cut off by Max tokens, or by the model's context.");
      if (usage) turn.showUsage(usage);
    }
  } finally {
    turn.showTiming(timingBar(serverTiming, begun - sent, performance.now() - begun));
  }
}

async function send(draft, settings, signal) {
  const own = conversation; // New chat replaces it
  const { questions, files } = own.next(draft);
  const turn = new Turn(draft, files, settings);
  const answer = { role: "assistant", content: "" };
  const keep = () => own.add(draft, { ...answer, content: answer.content.trim() }, settings.detail);
  if (own.changesDetail(settings.detail)) turn.note(`Detail is now ${settings.detail}, for earlier pictures too.`);
  report(null);
  byId("turns").append(turn.element);
  follow(turn.dialogue);
  closeSettingsOnSmallScreens();
  const ask = async () => stream(turn, await prepare(turn, questions, settings, signal), settings.key, signal, answer);
  try {
    await ask().catch((error) => {
      if (error.code !== "file_not_found") throw error;
      files.forEach((file) => file.dropUpload()); // the server has lost one, so upload them again
      return ask();
    });
    keep();
  } catch (error) {
    if (signal.aborted && answer.content) {
      turn.note("Stopped.");
      return keep();
    }
    if (signal.aborted) turn.note("Stopped before the answer began. This question is left out of the chat.");
    else turn.fail(error);
    turn.addButtons(element("button", { type: "button", onclick: () => restoreDraft(draft) }, "Edit and ask again"));
    if (!signal.aborted && isEmpty()) restoreDraft(draft); // unless the next question is being typed
    if (error.status === 401) askForKey();
  } finally {
    turn.end();
  }
}

function setRunning(controller) {
  if (document.activeElement.matches("#send, #stop")) byId("text").focus(); // that button is about to be disabled
  running = controller;
  byId("send").disabled = Boolean(running);
  byId("stop").hidden = !running;
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  const settings = !running && readSettings();
  if (!settings) return;
  setRunning(new AbortController());
  try {
    const draft = await takeDraft();
    if (draft) await send(draft, settings, running.signal);
  } finally {
    setRunning(null);
  }
};
byId("stop").onclick = () => running?.abort();
document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
byId("clear").onclick = () => {
  running?.abort();
  conversation.end();
  conversation = new Conversation();
  byId("turns").replaceChildren();
  byId("text").focus();
};

startSettings(findModel);
startComposer(report);
startCapture(report);
findModel();
