// Builds elements. Every string becomes a text node, so no answer or file name is ever read as markup.

export const $ = (id) => document.getElementById(id);

export function el(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = Object.assign(document.createElement(name), properties);
  element.classList.add(...classes);
  return fill(element, ...children);
}

// Replaces an element's children. Those that are null or false are left out.
export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter((child) => child != null && child !== false && child !== ""));
  return element;
}

export const button = (classes, onclick, ...children) =>
  el(`button${classes}`, { type: "button", onclick }, ...children);
export const percent = (share) => `${Math.round(100 * share)}%`;
export const number = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const pictureUrl = (id, page, size) => `picture/${id}/${page}/${size}`;

// Tells whether `value` differs from the last one for this element, so that a poll redraws only what has changed.
const drawn = new WeakMap();
export function hasChanged(element, value) {
  const text = JSON.stringify(value);
  return drawn.get(element) !== text && Boolean(drawn.set(element, text));
}
