// The questions and answers so far. Each request is made of them afresh, with the settings of the moment.

const LIVE_FRAMES = 2; // of a shared screen or camera: older ones would soon fill the context

export class Conversation {
  #answered = []; // of { draft, said, detail }
  #files = new Set();

  // Every question with the files that still go with it, and those files by the server's name for their part.
  next(draft) {
    draft.files.forEach((file) => this.#files.add(file));
    const all = [...this.#answered, { draft }];
    const stale = all.flatMap((one) => one.draft.files.filter((file) => file.live)).slice(0, -LIVE_FRAMES);
    const questions = all.map(({ draft, said }) => ({
      text: draft.text,
      files: draft.files.filter((file) => !stale.includes(file)),
      said,
    }));
    const parts = questions.flatMap(({ files }, q) => files.map((file, i) => [`messages[${2 * q}].content[${i}]`, file]));
    return { questions, files: new Map(parts) };
  }

  // Whether earlier pictures were last sent at another detail.
  changesDetail(detail) {
    return this.#answered.some(({ draft }) => draft.files.length) && this.#answered.at(-1).detail !== detail;
  }

  add(draft, said, detail) {
    this.#answered.push({ draft, said, detail });
  }

  end() {
    this.#files.forEach((file) => file.release());
  }
}

export async function messagesOf(questions, settings) {
  const messages = [];
  for (const { text, files, said } of questions) {
    const parts = await Promise.all(files.map((file) => file.part(settings)));
    messages.push({ role: "user", content: [...parts, ...(text ? [{ type: "text", text }] : [])] });
    if (said) messages.push(said);
  }
  return messages;
}
