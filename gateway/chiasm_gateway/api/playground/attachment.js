// A file of the conversation, and how it goes into a request.

import { deleteUpload, previews, upload } from "./api.js";

const MAX_BYTES = 256 * 2 ** 20; // in base64, a larger file nears a browser's limit on a string's length
const INLINE_VIDEO_BYTES = 8 * 2 ** 20; // a larger one is uploaded once, and not sent with every question
const VIDEO_SUFFIX = /\.(3gp|avi|flv|m2ts|m4v|mkv|mov|mp4|mpe?g|mts|mxf|ogv|ts|vob|webm|wmv)$/i; // often mislabelled

const uploaded = new Set();
addEventListener("pagehide", () => uploaded.forEach((file) => file.release()));

export class Attachment {
  #file;
  #url;
  #upload = null; // { key, controller, done, id }, where `done` resolves to the id
  #rendering = new AbortController();
  #previews = new Map(); // by API key and number of frames

  // `kind` is image, pdf or video. It has a data `url`, or a `file` to upload. A `live` one is a captured frame.
  constructor({ name, kind, url, file, live = false }) {
    Object.assign(this, { name, kind, live });
    this.#url = url;
    this.#file = file;
  }

  get isUploaded() {
    return Boolean(this.#upload?.id);
  }

  get needsUpload() {
    return !this.#url && !this.isUploaded;
  }

  // The file as a content part of a chat message.
  async part({ key, detail, frames }) {
    const url = this.#url;
    if (this.kind === "image") return { type: "image_url", image_url: { url, detail } };
    if (this.kind === "pdf") return { type: "file", file: { filename: this.name, file_data: url, detail } };
    const source = url ? { url } : { file_id: await this.#fileId(key) };
    return { type: "video_url", video_url: { ...source, detail, ...(frames && { num_frames: frames }) } };
  }

  // A file that the server refuses has no previews. The reason is shown once the question is sent.
  previews({ key, frames }) {
    const entry = `${key} ${this.kind === "video" ? frames : ""}`;
    const render = async (signal) => previews(await this.part({ key, detail: "low", frames }), key, signal);
    const forget = () => {
      this.#previews.delete(entry);
      return [];
    };
    if (!this.#previews.has(entry)) this.#previews.set(entry, render(this.#rendering.signal).catch(forget));
    return this.#previews.get(entry);
  }

  // Cancels or deletes the upload. The next request that needs the file uploads it again.
  dropUpload() {
    this.#upload?.controller.abort();
    if (this.isUploaded) deleteUpload(this.#upload.id, this.#upload.key);
    this.#upload = null;
    uploaded.delete(this);
  }

  // Cancels the previews and drops the upload. The file can still be sent again.
  release() {
    this.#rendering.abort();
    this.#rendering = new AbortController();
    this.dropUpload();
  }

  // An upload belongs to the API key that sent it, so another key needs its own.
  #fileId(key) {
    if (this.#upload?.key === key) return this.#upload.done;
    this.dropUpload();
    const started = (this.#upload = { key, controller: new AbortController() });
    uploaded.add(this);
    return (started.done = upload(this.#file, key, started.controller.signal).then(
      (id) => (started.id = id),
      (error) => {
        if (this.#upload === started) this.#upload = null;
        throw Object.assign(error, { file: this });
      },
    ));
  }
}

async function kindOf(file) {
  if (file.type.startsWith("video/") || VIDEO_SUFFIX.test(file.name)) return "video";
  return /^\s*%PDF-/.test(await file.slice(0, 1024).text()) || file.type === "application/pdf" ? "pdf" : "image";
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

export async function attach(file) {
  const { name } = file;
  const unreadable = () => Promise.reject(new Error(`${name} cannot be read. Is it a folder?`));
  const kind = await kindOf(file).catch(unreadable);
  if (kind === "video" && file.size > INLINE_VIDEO_BYTES) return new Attachment({ name, kind, file });
  if (file.size > MAX_BYTES) throw new Error(`${name} is too large for the playground.`);
  return new Attachment({ name, kind, url: await dataUrl(file).catch(unreadable) });
}
