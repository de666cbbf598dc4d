// Draws many small pictures: the grid of look-alikes, and the gallery of what is labelled.

import { $, button, counted, el, fill, number, pictureUrl } from "./dom.js";

const COLUMNS = 6; // of the grid

function tile({ id, name }, onclick, ...more) {
  const element = button(".tile", onclick, el("img", { src: pictureUrl(id, 0, "small"), alt: name }), more);
  return Object.assign(element, { title: name, picture: id });
}

const isChosen = (element) => element.getAttribute("aria-pressed") === "true";
export const chosenIds = () => [...$("grid").children].filter(isChosen).map((element) => element.picture);

export function showGrid(tiles, onChange) {
  const elements = tiles.map((own) => {
    const element = tile(own, () => {
      element.setAttribute("aria-pressed", !isChosen(element));
      onChange();
    });
    element.setAttribute("aria-pressed", own.is_chosen);
    return element;
  });
  fill($("grid"), elements);
  elements[0].focus();
}

export function chooseAllOrNone() {
  const tiles = [...$("grid").children];
  const lacksSome = !tiles.every(isChosen);
  tiles.forEach((element) => element.setAttribute("aria-pressed", lacksSome));
}

export function moveInGrid(across, down) {
  const tiles = [...$("grid").children];
  tiles[Math.max(tiles.indexOf(document.activeElement), 0) + across + down * COLUMNS]?.focus();
}

export function showGallery({ tiles, total, size }, { start, answer }, classes, { open, go }) {
  const filter = el(
    "select",
    { ariaLabel: "Class", onchange: () => go({ start: 0, answer: filter.value || null }) },
    el("option", { value: "" }, "All classes"),
    classes.map(({ name }) => el("option", { value: name, selected: name === answer }, name)),
  );
  const range = total > size ? `${number(start + 1)} to ${number(start + tiles.length)} of ` : "";
  fill(
    $("gallery"),
    el(
      "div.row",
      {},
      classes.length > 0 && filter,
      el(
        "span.note",
        {},
        total
          ? `${range}${counted(total, "label")}, the latest first. Click one to change it.`
          : "Nothing is labelled yet.",
      ),
      start > 0 && button("", () => go({ answer, start: start - size }), "Newer"),
      start + size < total && button("", () => go({ answer, start: start + size }), "Older"),
    ),
    el(
      "div.tiles",
      {},
      tiles.map((own) => tile(own, () => open(own.id), el("span", {}, own.label))),
    ),
  );
}
