// Shows a card's picture or pages, which can be zoomed and dragged.

import { $, button, el, fill, pictureUrl } from "./dom.js";

const MOST_ZOOM = 12;
const stage = $("stage");
let loaded = new Map(); // the pictures of the next cards, by their ids
let card, page, image, onFault;
let zoom = { scale: 1, x: 0, y: 0 };

function picture(id, number) {
  const element = el("img", { src: pictureUrl(id, number, "screen"), draggable: false });
  element.ready = element.decode().then(
    () => true,
    () => false,
  );
  return element;
}

export function preload(ids) {
  loaded = new Map(ids.map((id) => [id, loaded.get(id) ?? picture(id, 0)]));
}

export function showCard(next, whenBroken) {
  [card, onFault] = [next, whenBroken];
  const thumbnail = (_, number) =>
    button(
      "",
      () => showPage(number),
      el("img", { src: pictureUrl(card.id, number, "small"), loading: "lazy", alt: "" }),
      number + 1,
    );
  $("pages").hidden = !(card.pages > 1);
  fill($("pages"), card.pages > 1 && Array.from({ length: card.pages }, thumbnail));
  card.fault ? showFault(card.fault) : showPage(0);
}

export function turnPage(step) {
  if (page + step >= 0 && page + step < card.pages) showPage(page + step);
}

async function showPage(number) {
  const own = (image = (number === 0 && loaded.get(card.id)) || picture(card.id, number));
  [page, own.alt] = [number, card.name];
  fill(stage, own);
  setZoom(1, 0, 0);
  [...$("pages").children].forEach((child, at) => child.setAttribute("aria-current", at === number));
  $("pages").children[number]?.scrollIntoView({ block: "nearest", inline: "nearest" });
  if (await own.ready) return;
  const reply = await fetch(own.src).catch(() => null);
  const cause = reply?.status === 422 && (await reply.text());
  if (cause && own === image) onFault(cause);
}

function showFault(cause) {
  image = null;
  stage.classList.remove("zoomed");
  fill(stage, el("div.fault", {}, el("h2", {}, "This one cannot be shown"), el("p.note", {}, cause)));
}

function setZoom(scale, x, y) {
  const within = (offset, side) => Math.min(0, Math.max(offset, side * (1 - scale)));
  zoom =
    scale === 1 ? { scale, x: 0, y: 0 } : { scale, x: within(x, stage.clientWidth), y: within(y, stage.clientHeight) };
  image.style.transform = `translate(${zoom.x}px, ${zoom.y}px) scale(${scale})`;
  stage.classList.toggle("zoomed", scale > 1);
  if (scale > 1 && !image.isSharp) {
    const [own, sharp] = [image, el("img", { src: pictureUrl(card.id, page, "zoom") })];
    own.isSharp = true;
    sharp.decode().then(
      () => (own.src = sharp.src),
      () => {},
    );
  }
}

// Zooms about a point of the stage, which stays where it is.
export function zoomBy(factor, x = stage.clientWidth / 2, y = stage.clientHeight / 2) {
  if (!image) return;
  const scale = Math.min(Math.max(zoom.scale * factor, 1), MOST_ZOOM);
  setZoom(scale, x - ((x - zoom.x) * scale) / zoom.scale, y - ((y - zoom.y) * scale) / zoom.scale);
}

function pointOf(event) {
  const { left, top } = stage.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

let dragged = 0; // pixels since the button went down
stage.onwheel = (event) => {
  event.preventDefault();
  zoomBy(Math.exp(-event.deltaY / (event.ctrlKey ? 100 : 400)), ...pointOf(event)); // a pinch comes with ctrlKey
};
stage.onpointerdown = () => (dragged = 0);
stage.onpointermove = (event) => {
  if (!(event.buttons && image)) return;
  dragged += Math.hypot(event.movementX, event.movementY);
  setZoom(zoom.scale, zoom.x + event.movementX, zoom.y + event.movementY);
};
stage.onclick = (event) => dragged < 5 && zoomBy(zoom.scale > 1 ? 0 : 2.5, ...pointOf(event));
