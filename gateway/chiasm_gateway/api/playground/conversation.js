// The questions and answers so far. Every request is rebuilt from them with the current settings.

const LIVE_FRAMES = 2; // captured frames that stay in the chat: more would soon fill the context

export class Conversation {
  #answered = []; // of { draft, answer, detail }
  #files = new Set();

  // Returns the next request's questions, and their files by the path that the server's replies use for a part.
  next(draft) {
    draft.files.forEach((file) => this.#files.add(file));
    const all = [...this.#answered, { draft }];
    const stale = all.flatMap((one) => one.draft.files.filter((file) => file.live)).slice(0, -LIVE_FRAMES);
    const questions = all.map(({ draft, answer }) => ({
      text: draft.text,
      files: draft.files.filter((file) => !stale.includes(file)),
      answer,
    }));
    const parts = questions.flatMap(({ files }, q) => files.map((file, i) => [`messages[${2 * q}].content[${i}]`, file]));
    return { questions, files: new Map(parts) };
  }

  // Whether earlier pictures were last sent at another detail.
  changesDetail(detail) {
    return this.#answered.some(({ draft }) => draft.files.length) && this.#answered.at(-1).detail !== detail;
  }

  add(draft, answer, detail) {
    this.#answered.push({ draft, answer, detail });
  }

  end() {
    this.#files.forEach((file) => file.release());
  }
}

export async function messagesOf(questions, settings) {
  const messages = [];
  for (const { text, files, answer } of questions) {
    const parts = await Promise.all(files.map((file) => file.part(settings)));
    messages.push({ role: "user", content: [...parts, ...(text ? [{ type: "text", text }] : [])] });
    if (answer) messages.push(answer);
  }
  return messages;
}
