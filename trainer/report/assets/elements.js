"use strict";
// The data, and the pieces that all views are made of. Text enters the page only as text nodes.

const embedded = (id) => JSON.parse(document.getElementById(id).textContent);
const report = embedded("content");
const runs = report.runs;
const COLORS = ["#4f63e6", "#f08a24", "#14a38b", "#e0486b", "#9160d9", "#22a5d6", "#b59a10", "#7b8598"];
const color = (index) => COLORS[index] ?? `hsl(${(index * 137.5) % 360}, 55%, 52%)`;

runs.forEach((run, index) => {
  Object.assign(run, { index, color: color(index), groups: new Map() });
  run.curves = new Map(run.curves);
  run.dumps = new Map(run.dumps);
  run.settings = new Map(run.config);
  for (const curve of run.curves.values()) {
    const first = curve.steps[0];
    if (curve.steps.length === 1) curve.steps = curve.values.map((_, place) => first + place);
  }
});

/** Responses are parsed only when a view needs them. */
function groupsOf(run, kind) {
  if (!run.groups.has(kind)) {
    const groups = run.dumps.has(kind) ? embedded(`groups-${run.index}-${kind}`) : [];
    // Ids come from the content, so that they hold in another run, and in a later report on this one.
    for (const [id, repeats] of groupedBy(groups, (group) => `${group.step}-${group.prompt}`)) {
      repeats.forEach((group, place) => {
        const repeat = place ? `-${place + 1}` : "";
        Object.assign(group, { kind, id: id + repeat, moment: `${kind}-${group.step}${repeat}` }, scoresOf(group));
      });
    }
    run.groups.set(kind, groups);
  }
  return run.groups.get(kind);
}

function scoresOf(group) {
  const scores = group.responses.map((response) => response.score).filter(isNumber).sort((one, other) => other - one);
  const [best, worst] = [scores[0] ?? null, scores.at(-1) ?? null];
  return { scores, best, worst, mean: mean(scores), spread: scores.length > 1 ? best - worst : null };
}

function groupedBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

const isNumber = Number.isFinite;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => (values.length ? sum(values) / values.length : null);
const highest = (values) => values.reduce((most, value) => Math.max(most, value), -Infinity);
const lowest = (values) => values.reduce((least, value) => Math.min(least, value), Infinity);
const distinct = (values) => [...new Set(values)];
const finalOf = (curve) => curve?.values.findLast(isNumber) ?? null;
const finalStepOf = (curve) => curve.steps[curve.values.findLastIndex(isNumber)];
const nearest = (items, step) => items.reduce((best, item) => (Math.abs(item.step - step) < Math.abs(best.step - step) ? item : best), items[0]);
const count = (value, noun) => `${value.toLocaleString("en")} ${noun}${value === 1 ? "" : "s"}`;
const capital = (text) => text[0].toUpperCase() + text.slice(1);

function format(value) {
  if (!isNumber(value)) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return value.toExponential(2);
  return value.toLocaleString("en", size < 1000 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
}

const signed = (value) => (value > 0 ? "+" : "") + format(value);

function duration(seconds) {
  if (!isNumber(seconds)) return "–";
  if (seconds < 0.1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${format(seconds)} s`;
  return seconds < 7200 ? `${format(seconds / 60)} min` : `${format(seconds / 3600)} h`;
}

/** `h("div.card", {title}, ...children)`. The properties are optional, and empty children are skipped. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(element, properties);
    Object.assign(element.style, style);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const swatch = (background) => h("span.swatch", { style: { background } });
const badge = (run) => h(`span.badge.${run.status}`, capital(run.status));
const empty = (...children) => h("div.card.empty", children);
const section = (key, title, ...children) => h("section", { key }, h("h2", title), children);

function card(title, subtitle, ...children) {
  return h("div.card", { key: children.find((child) => child?.chart)?.key }, h("h3", title), subtitle && h("div.subtitle", subtitle), children);
}

/** Where a curve's last value is not from the run's last step, the step that it is from. */
function earlierStepNote(run, curve) {
  return curve?.count > 0 && finalStepOf(curve) !== run.lastStep && h("small.when", ` at step ${finalStepOf(curve)}`);
}
