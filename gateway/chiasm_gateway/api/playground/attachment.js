// A file of the conversation, and how it goes into a request.

import { deleteUpload, previews, upload } from "./api.js";

const MOST_BYTES = 256 * 2 ** 20; // a browser's strings end not far above this, in base64
const INLINE_VIDEO_BYTES = 8 * 2 ** 20; // a larger one is uploaded once, and not sent with every question

const uploaded = new Set();
addEventListener("pagehide", () => uploaded.forEach((file) => file.release()));

export class Attachment {
  #file;
  #url;
  #work = new AbortController();
  #upload = null;
  #delete = null;
  #previews = new Map(); // by the number of frames

  // `kind` is image, pdf or video. It has a data `url`, or a `file` to upload. A `live` one is a shared frame.
  constructor({ name, kind, url, file, live = false }) {
    Object.assign(this, { name, kind, live });
    this.#url = url;
    this.#file = file;
  }

  get needsUpload() {
    return !this.#url && !this.#delete;
  }

  async part({ key, detail, frames }) {
    const url = this.#url;
    if (this.kind === "image") return { type: "image_url", image_url: { url, detail } };
    if (this.kind === "pdf") return { type: "file", file: { filename: this.name, file_data: url, detail } };
    const source = url ? { url } : { file_id: await (this.#upload ??= this.#send(key)) };
    return { type: "video_url", video_url: { ...source, detail, ...(frames && { num_frames: frames }) } };
  }

  // There are none of a file that the server refuses, which says why once the question is sent.
  previews({ key, frames }) {
    const count = this.kind === "video" ? frames : null;
    const draw = async (signal) => previews(await this.part({ key, detail: "low", frames }), key, signal);
    const forget = () => {
      this.#previews.delete(count);
      return [];
    };
    if (!this.#previews.has(count)) this.#previews.set(count, draw(this.#work.signal).catch(forget));
    return this.#previews.get(count);
  }

  // Ends what the server does and keeps for it. It can still be sent again.
  release() {
    this.#work.abort();
    this.#work = new AbortController();
    this.#delete?.();
    this.#upload = this.#delete = null;
    uploaded.delete(this);
  }

  async #send(key) {
    try {
      const id = await upload(this.#file, key, this.#work.signal);
      this.#delete = () => deleteUpload(id, key);
      uploaded.add(this);
      return id;
    } catch (error) {
      this.#upload = null;
      throw Object.assign(error, { file: this });
    }
  }
}

async function kindOf(file) {
  if (file.type.startsWith("video/") || /\.(m4v|mkv|mov|mp4|webm)$/i.test(file.name)) return "video";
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
  if (file.size > MOST_BYTES) throw new Error(`${name} is too large for the playground.`);
  return new Attachment({ name, kind, url: await dataUrl(file).catch(unreadable) });
}
