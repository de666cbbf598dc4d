// Draws the list of classes, each with its number key, and the box in which one is found or added.

import { button, el, fill, hasChanged, number } from "./dom.js";

// Maps keys to classes. A class that is named by a digit has that key.
export function keysOf(classes) {
  const names = classes.map(({ name }) => name);
  const others = names.filter((name) => !/^\d$/.test(name));
  return new Map([..."1234567890"].map((key) => [key, names.includes(key) ? key : others.shift()]));
}

export function classPanel({ choose, add, rename }) {
  let shown = { classes: [] };
  const list = el("div.classes");
  const finder = el("input", {
    id: "finder",
    placeholder: "Find or add a class",
    ariaLabel: "Class",
    spellcheck: false,
  });
  const typed = () => finder.value.trim().toLowerCase();
  const matches = () => shown.classes.filter(({ name }) => name.toLowerCase().includes(typed()));

  // Enter takes the class of that name, or else the only one that starts so. If none does, the name is a new class's.
  function found() {
    const names = shown.classes.map(({ name }) => name);
    const begun = names.filter((name) => name.toLowerCase().startsWith(typed()));
    const whole =
      names.find((name) => name === finder.value.trim()) ?? begun.find((name) => name.toLowerCase() === typed());
    return whole ?? (begun.length > 1 ? null : (begun[0] ?? finder.value.trim()));
  }

  function take(use, name) {
    if (!(typed() && name)) return finder.focus();
    finder.value = "";
    finder.blur();
    draw();
    use(name);
  }

  finder.oninput = () => draw();
  finder.onkeydown = (event) => {
    if (event.key === "Escape") {
      finder.value = "";
      draw();
    }
    if (event.key !== "Enter" || event.isComposing || !typed()) return;
    event.preventDefault();
    event.stopPropagation();
    take(choose, event.shiftKey ? finder.value : found());
  };

  function startRenaming(row, name) {
    const input = el("input", {
      value: name,
      ariaLabel: "New name",
      placeholder: "Leave blank to remove an unused class",
    });
    input.onblur = () => queueMicrotask(() => hasChanged(list, null) && draw());
    input.onkeydown = (event) => {
      if (event.key !== "Enter" || event.isComposing) return;
      event.preventDefault();
      event.stopPropagation();
      rename(name, input.value);
      input.blur();
    };
    fill(row, input);
    input.select();
  }

  function draw(next = shown) {
    shown = next;
    if (list.contains(document.activeElement) && document.activeElement.matches("input")) return;
    if (!hasChanged(list, [shown, typed()])) return;
    const keys = new Map([...keysOf(shown.classes)].map(([key, name]) => [name, key]));
    const rows = matches().map(({ name, count }) => {
      const parts = [el("kbd", {}, keys.get(name)), el("span.name", {}, name), el("span.note", {}, number(count))];
      const row = el(
        "div.class",
        {},
        button(".choose", () => (typed() ? take(choose, name) : choose(name)), parts),
        button(".quiet", () => startRenaming(row, name), "Rename"),
      );
      row.classList.toggle("suggested", name === (typed() ? found() : shown.suggested));
      row.classList.toggle("given", name === shown.label);
      return row;
    });
    const text = finder.value.trim();
    const isNew = text && !shown.classes.some(({ name }) => name.toLowerCase() === typed());
    const parts = [el("kbd", {}, found() === text ? "↵" : "⇧↵"), el("span.name", {}, `New class “${text}”`)];
    const offer = el(
      found() === text ? "div.class.suggested" : "div.class",
      {},
      button(".choose", () => take(choose, text), parts),
    );
    const hint =
      !(text || rows.length) && el("p.note", {}, "There are no classes yet. Type this picture's, and press Enter.");
    fill(list, rows, isNew && offer, hint);
  }

  return {
    elements: [
      el(
        "div.row",
        {},
        finder,
        button("", () => take(add, finder.value), "Add"),
      ),
      list,
    ],
    draw,
  };
}
