// The header's model: a name where the server has one, and a menu of those that can chat where it has several.

import { byId, element } from "./dom.js";

const menu = byId("models");

// `models` are the entries of /v1/models. A choice that is still served is kept.
export function showModels(models) {
  const earlier = menu.value;
  const names = models.filter((model) => model.task === "generate").map((model) => model.id);
  menu.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
  if (names.includes(earlier)) menu.value = earlier;
  menu.hidden = models.length < 2 || !names.length;
  showAnsweringModel(models[0].id);
}

export function showAnsweringModel(name) {
  byId("model").textContent = menu.hidden ? name : "";
}

// A request's `model` field. With no menu it is left out, so that a chat goes on after the server's model changes.
export function modelField() {
  return menu.hidden ? {} : { model: menu.value };
}
