// Draws the Train button's progress, and the page of scores and commands.

import { $, button, counted, el, fill, hasChanged, number, percent } from "./dom.js";

const OUTCOMES = {
  stopped: "Stopped. Train goes on from there, or starts again if the labels have changed.",
  unchanged: "No label has changed since the last round.",
};

function progressOf({ stage, step, steps, is_stopping, outcome }) {
  if (stage && is_stopping) return "Saving and stopping…";
  if (stage === "training") return `Training: update ${number(step)} of ${number(steps)}`;
  const stages = {
    preparing: "Checking the labels…",
    choosing: "Choosing settings by short trials…",
    scoring: "Scoring…",
  };
  return (
    stages[stage] ??
    { stopped: "Stopped", failed: "Training failed", unchanged: "Nothing new to train on" }[outcome] ??
    ""
  );
}

export function drawModel(state) {
  const { training, rounds, commands } = state;
  const last = rounds.at(-1);
  $("progress").textContent = progressOf(training);
  $("count-model").textContent = last?.interval
    ? `${percent(last.score)} (${last.interval.map(percent).join(" to ")})`
    : "";
  Object.assign($("train"), { textContent: training.stage ? "Stop" : "Train", title: training.obstacle });
  $("train").disabled = !training.stage && Boolean(training.obstacle);
  $("train").classList.toggle("primary", !training.stage);
  Object.assign($("bar"), { hidden: !training.stage, max: training.steps || 1, value: training.step || 0 });
  if (
    !hasChanged($("model"), [
      rounds,
      commands,
      training.detail,
      training.outcome,
      training.obstacle,
      training.warnings,
      training.stage,
    ])
  )
    return;
  const note = training.stage
    ? training.detail || "A round is training. You can go on labelling."
    : OUTCOMES[training.outcome];
  const remarks = [note, ...(last?.caveats ?? []), ...(training.warnings ?? [])].filter(Boolean);
  fill(
    $("model"),
    el(
      "div",
      {},
      scoreBox(last, training),
      rounds.some((round) => round.interval) &&
        box(
          "Score by count of labels",
          chart(rounds),
          el("p.note", {}, "Each round was scored on the pictures of its time, so early points rest on few."),
        ),
    ),
    el(
      "div",
      {},
      commands.map(([title, command]) => commandBox(title, command)),
      !commands.length &&
        box(
          "What comes next",
          el("p.note", {}, "After a round, the commands to label the rest and to export the model are here."),
        ),
      remarks.length > 0 &&
        box(
          "Notes",
          [...new Set(remarks)].map((text) => el("p.note", {}, text)),
        ),
    ),
  );
}

const box = (title, ...children) => el("section.box", {}, el("h3", {}, title), ...children);

function scoreBox(round, training) {
  if (!round) {
    const first =
      training.obstacle || "Train tunes the model on your labels, and scores it on a random fifth that it never sees.";
    return box("No score yet", el("p.note", {}, first));
  }
  if (!round.interval)
    return box("No score", el("p.note", {}, "This round was not scored. Press Train to try that again."));
  const fields = Object.entries(round.fields)
    .sort((one, other) => one[1] - other[1])
    .slice(0, 8);
  return box(
    round.metric[0].toUpperCase() + round.metric.slice(1),
    el(
      "p.score",
      {},
      percent(round.score),
      el("small", {}, `95% interval ${round.interval.map(percent).join(" to ")}`),
    ),
    el(
      "p.note",
      {},
      `On ${counted(round.rows, "picture")} that it never saw, after ${counted(round.labels, "label")}. The base model has ${percent(round.base)}.`,
    ),
    round.against_previous && el("p", {}, round.against_previous),
    fields.length > 0 &&
      el("p.note", {}, `By field: ${fields.map(([name, score]) => `${name} ${percent(score)}`).join(", ")}`),
  );
}

function commandBox(title, command) {
  const copy = button(
    ".quiet",
    () => navigator.clipboard.writeText(command).then(() => (copy.textContent = "Copied")),
    "Copy",
  );
  return el(
    "section.box",
    {},
    el("div.row", {}, el("h3", {}, title), copy),
    el(
      "code",
      {},
      command.split(/(?= --)/).map((part) => el("span", {}, part)),
    ),
  );
}

function chart(all) {
  const rounds = all.filter((round) => round.interval && round.metric === all.findLast((own) => own.metric).metric);
  const [width, height, most] = [580, 230, 1.1 * Math.max(...rounds.map((round) => round.labels))];
  const x = (labels) => 44 + ((width - 54) * labels) / most;
  const y = (score) => 10 + (height - 44) * (1 - Math.min(score, 1));
  const svg = (tag, attributes, ...children) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
    return fill(element, ...children);
  };
  const across = (kind, score) => svg("line", { class: kind, x1: x(0), x2: x(most), y1: y(score), y2: y(score) });
  const text = (left, top, anchor, words) => svg("text", { x: left, y: top, "text-anchor": anchor }, words);
  const { base } = rounds.at(-1);
  return svg(
    "svg",
    {
      viewBox: `0 0 ${width} ${height}`,
      role: "img",
      "aria-label": rounds.map((round) => `${percent(round.score)} at ${round.labels} labels`).join(", "),
    },
    [0, 0.25, 0.5, 0.75, 1].flatMap((score) => [across("rule", score), text(36, y(score) + 4, "end", percent(score))]),
    across("base", base),
    text(x(0) + 4, y(base) + (base > 0.9 ? 14 : -5), "start", "base model"),
    svg("polyline", { points: rounds.map((round) => `${x(round.labels)},${y(round.score)}`).join(" ") }),
    rounds.flatMap(({ labels, score, interval }, at) => [
      svg("line", { class: "interval", x1: x(labels), x2: x(labels), y1: y(interval[0]), y2: y(interval[1]) }),
      svg("circle", { cx: x(labels), cy: y(score), r: 4 }),
      !(Math.abs(x(rounds[at + 1]?.labels) - x(labels)) < 28) && text(x(labels), height - 16, "middle", number(labels)),
    ]),
    text(x(0), height - 16, "start", "labels"),
  );
}
