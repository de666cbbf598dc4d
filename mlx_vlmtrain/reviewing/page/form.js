// Draws the inputs for a JSON answer. Each part is an element with a `read` that returns its values.

import { button, el, percent } from "./dom.js";

// `doubtOf` maps a field's path to a remark, if that field should be checked.
export function formOf(field, value, doubtOf, path = [], title = "") {
  if (field.kind === "object") {
    const own = new Map(Object.entries(value ?? {}));
    const parts = field.fields.map((part) =>
      formOf(part, own.get(part.name), doubtOf, [...path, part.name], part.name),
    );
    const read = () => Object.fromEntries(parts.map((part, at) => [field.fields[at].name, part.read()]));
    return el(path.length ? "fieldset" : "div.fields", { read }, title && el("legend", {}, title), parts);
  }
  if (field.kind === "array") return listOf(field.fields[0], value ?? [], doubtOf, path, title);
  const input = inputOf(field, value ?? "");
  const doubt = doubtOf(path.join(".").normalize());
  input.name = path.join(".");
  const caption = (title || doubt) && el("span", {}, el("span", {}, title), doubt && el("span", {}, doubt));
  return el(doubt ? "label.field.doubtful" : "label.field", { read: () => input.value }, caption, input);
}

function listOf(field, values, doubtOf, path, title) {
  const entry = (value, at) => {
    const part = formOf(field, value, doubtOf, [...path, at]);
    const remove = button(".quiet", () => row.remove(), "✕");
    const row = el("div.entry", { read: part.read }, part, remove);
    remove.ariaLabel = "Remove";
    return row;
  };
  const add = button(
    ".quiet",
    () => {
      add.before(entry(undefined, "new"));
      add.previousSibling.querySelector("input, select, textarea")?.focus();
    },
    "+ Add",
  );
  const read = () => [...list.children].filter((child) => child.read).map((child) => child.read());
  const list = el("fieldset", { read }, title && el("legend", {}, title), values.map(entry), add);
  return list;
}

function inputOf(field, value) {
  if (field.options.length) {
    const options = [...new Set(["", ...field.options, value])];
    return el(
      "select",
      {},
      options.map((text) => el("option", { value: text, selected: text === value }, text)),
    );
  }
  // An <input> would drop line breaks.
  const rows = Math.min(Math.max(value.split("\n").length, Math.ceil(value.length / 44)), 5);
  return rows > 1 ? el("textarea", { value, rows }) : el("input", { value, spellcheck: false });
}

const SURE = 0.9; // a field's confidence, below which it is marked

export function doubtsOf(card) {
  const confidences = new Map(Object.entries(card.suggestion?.field_confidence ?? {}));
  const suspicions = new Map(Object.entries(card.field_suspicion ?? {}));
  if (!card.label) return (path) => confidences.get(path) < SURE && `check: ${percent(confidences.get(path))} sure`;
  return (path) => {
    const theirs = path.split(".").reduce((value, step) => value?.[step], card.suggestion?.values);
    return (
      suspicions.get(path) > 0.5 && (typeof theirs === "string" ? `the model reads ${theirs || "nothing"}` : "check")
    );
  };
}
