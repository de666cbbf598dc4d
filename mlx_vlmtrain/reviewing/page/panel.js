// Draws the right-hand side of a card: what the model suggests, and the inputs for the answer.

import { classPanel } from "./classes.js";
import { $, button, el, fill, hasChanged, percent } from "./dom.js";
import { doubtsOf, formOf } from "./form.js";

const SOURCES = {
  tuned: "The tuned model",
  base: "The base model",
  probe: "A probe on your labels",
  file: "The data's unchecked answer",
};
let classes, inputs, redraw, drawn;
let isTouched = false; // the inputs hold something that is not saved
let revealed = null; // the scoring card whose suggestion was asked for
const undone = new Map(); // the last few answers that were saved, by card, to fill in again after an undo

export function setUp(draw, classActions) {
  [redraw, classes] = [draw, classPanel(classActions)];
  $("answer").onsubmit = (event) => event.preventDefault();
}

// What is typed but not saved outlasts a reload.
const draftKey = (card) => `${location.pathname} ${card.id} ${card.label}`;
export const keepDraft = (card) => isTouched && sessionStorage.setItem(draftKey(card), JSON.stringify(inputs.read()));
export const typedAnswer = () => inputs?.read();
export const hasTyping = () => (inputs ? isTouched : document.activeElement.value !== "");

export function noteSaved(card, answer) {
  sessionStorage.removeItem(draftKey(card));
  if (!card.label) undone.set(card.id, answer);
  if (undone.size > 50) undone.delete(undone.keys().next().value);
}

export function drawPanel(state, whole, chosen) {
  // A person who sees a suggestion tends to agree with it, which would flatter the score.
  const isBlind = whole.is_for_scoring && !whole.label && revealed !== whole.id;
  const card = isBlind ? { ...whole, suggestion: null } : whole;
  const areClasses = state.kind === "classes";
  $("question").textContent = card.question;
  $("answer").inert = Boolean(card.fault);
  if (areClasses) {
    [inputs, isTouched] = [null, false];
    if (hasChanged($("answer"), "classes")) fill($("answer"), classes.elements);
    classes.draw({ classes: state.classes, suggested: card.suggestion?.answer, label: card.label });
  } else {
    const isNewCard = hasChanged($("actions"), [isBlind, state.form]) || whole !== drawn || !inputs;
    drawn = whole;
    const isNewAnswer = hasChanged($("answer"), [card.id, card.suggestion, card.field_suspicion]);
    if (isNewCard || (isNewAnswer && !isTouched)) drawInputs(state, card, isNewCard);
  }
  drawSuggestion(state, card, isBlind, isBlind && whole.suggestion);
  const verb = isTouched || !(areClasses || card.label || card.suggestion) ? "Save" : card.label ? "Keep" : "Accept";
  $("accept").firstChild.textContent = card.fault ? "Next" : chosen == null ? verb : `${verb} ${chosen}`;
  $("accept").disabled = areClasses && !(card.label || card.suggestion || card.fault);
}

function drawInputs(state, card, isNewCard) {
  const draft = JSON.parse(sessionStorage.getItem(draftKey(card))) ?? (card.label ? null : undone.get(card.id));
  const start = draft ?? (card.label ? { answer: card.label, values: card.values } : (card.suggestion ?? {}));
  const hadFocus = $("answer").contains(document.activeElement);
  isTouched = Boolean(draft);
  if (state.form && (start.values != null || !start.answer)) {
    const form = formOf(state.form, start.values, doubtsOf(card));
    inputs = { element: form, read: () => ({ values: form.read() }) };
  } else {
    const box = el("textarea", { name: "answer", value: start.answer ?? "", rows: 8, ariaLabel: "Answer" });
    inputs = { element: box, read: () => ({ answer: box.value }) };
  }
  fill($("answer"), inputs.element);
  inputs.element.oninput = () => {
    isTouched = true;
    keepDraft(card);
    redraw();
  };
  if (!card.fault && (isNewCard || hadFocus)) startEditing();
}

// Selects the first field that is in doubt, or else goes to the end of the first of all.
export function startEditing() {
  const any = ":is(input, select, textarea)";
  const doubtful = $("answer").querySelector(`.doubtful ${any}`);
  const input = doubtful ?? $("answer").querySelector(any);
  input?.focus();
  input?.setSelectionRange?.(doubtful ? 0 : input.value.length, input.value.length);
}

export const stopEditing = () => document.activeElement.blur();

function drawSuggestion(state, { id, suggestion, label, fault, is_waiting, why_none, suspicion }, isBlind, canReveal) {
  const areClasses = state.kind === "classes";
  const sure = suggestion?.source === "tuned" && areClasses ? `, ${percent(suggestion.confidence)} sure` : "";
  let [note, answer] = [suggestion && SOURCES[suggestion.source] + sure, suggestion?.answer];
  if (isTouched) note = "Your changes are not saved yet.";
  else if (label) {
    const other = !state.form && answer && answer !== label ? ` The model says “${answer}”.` : "";
    [note, answer] = [`Your label.${suspicion > 0.5 ? " The audit doubts it." : ""}${other}`, label];
  } else if (fault) note = "Go on to the next. It stays under Skipped.";
  else if (isBlind) note = "This one counts for the score, so nothing is suggested.";
  else if (!suggestion && is_waiting)
    note = state.model.status === "loading" ? "The model is loading…" : "The model is looking…";
  else if (!suggestion)
    note = why_none || (state.training.stage ? "The model is busy training." : "There is no suggestion yet.");
  const offers = Boolean(canReveal) && !isTouched;
  if (!hasChanged($("suggestion"), [id, note, answer, areClasses, offers])) return;
  const reveal = button(".quiet", () => ((revealed = id), redraw()), "Fill it in, and I will check every word");
  $("suggestion").classList.toggle("offered", Boolean(answer));
  fill(
    $("suggestion"),
    el("p.note", {}, note),
    offers && reveal,
    areClasses && el(answer ? "b" : "b.faint", {}, answer ?? "–"),
  );
}
