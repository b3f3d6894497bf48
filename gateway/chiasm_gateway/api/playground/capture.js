// A shared screen or camera. Nothing leaves the browser but one frame with each question.

import { Attachment } from "./attachment.js";
import { byId, element } from "./dom.js";

const SOURCES = {
  // As a PNG, the tiles of a screen that have not changed keep their pixels, and are reused.
  screen: { format: "image/png", open: (devices) => devices.getDisplayMedia({ video: true }) },
  camera: { format: "image/jpeg", open: (devices) => devices.getUserMedia({ video: { facingMode: "environment" } }) },
};
const FAULTS = { NotAllowedError: "permission was not given", NotFoundError: "there is none" };

const panel = byId("live");
const video = panel.querySelector("video");
let source = null;

function stop() {
  video.srcObject?.getTracks().forEach((track) => track.stop());
  video.srcObject = source = null;
  panel.hidden = true;
}

async function share(name) {
  if (!navigator.mediaDevices) throw new Error("a browser allows that only on localhost or over HTTPS");
  const stream = await SOURCES[name].open(navigator.mediaDevices);
  stop();
  stream.getVideoTracks()[0].onended = stop; // the user may stop it with the browser's own button
  video.srcObject = stream;
  await video.play();
  source = name;
  panel.querySelector("span").textContent = `Each question sends a frame of your ${name}.`;
  panel.hidden = false;
}

export function startCapture(report) {
  for (const name of Object.keys(SOURCES)) {
    const explain = (error) => new Error(`The ${name} cannot be shared: ${FAULTS[error.name] ?? error.message}.`);
    byId(name).onclick = async () => {
      report(await share(name).catch(explain));
      byId("text").focus();
    };
  }
  byId("screen").hidden = Boolean(navigator.mediaDevices) && !navigator.mediaDevices.getDisplayMedia; // as on phones
  panel.querySelector("button").onclick = () => {
    stop();
    byId("text").focus();
  };
}

// Returns the current frame in a list, which is empty if nothing is shared.
export function currentFrame() {
  if (!source) return [];
  const canvas = element("canvas", { width: video.videoWidth, height: video.videoHeight });
  canvas.getContext("2d").drawImage(video, 0, 0);
  const name = `${source} at ${new Date().toLocaleTimeString("en-GB")}`;
  return [new Attachment({ name, kind: "image", url: canvas.toDataURL(SOURCES[source].format), live: true })];
}
