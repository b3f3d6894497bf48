// Buttons that copy text.

import { element, styled } from "./dom.js";

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page on plain HTTP, as a phone sees it, has only the older way.
  const focused = document.activeElement;
  const holder = styled("textarea", "offstage", text);
  document.body.append(holder);
  holder.select();
  const copied = document.execCommand("copy");
  holder.remove();
  focused.focus();
  if (!copied) throw new Error("refused");
}

export function copyButton(label, makeText) {
  const button = element("button", { type: "button" }, label);
  button.onclick = async () => {
    button.textContent = await copy(makeText()).then(
      () => "Copied",
      () => "The browser refused",
    );
    setTimeout(() => (button.textContent = label), 1500);
  };
  return button;
}
