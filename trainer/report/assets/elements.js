"use strict";
// The data, and the pieces that all views are made of. Text enters the page only as text nodes.

const embedded = (id) => JSON.parse(document.getElementById(id).textContent);
const report = embedded("content");
const runs = report.runs;
const COLORS = ["#4f63e6", "#f08a24", "#14a38b", "#e0486b", "#9160d9", "#22a5d6", "#b59a10", "#7b8598"];
const color = (index) => COLORS[index] ?? `hsl(${(index * 137.5) % 360}, 55%, 52%)`;

runs.forEach((run, index) => {
  Object.assign(run, { index, color: color(index), shown: true, groups: new Map() });
  run.curves = new Map(run.curves);
  run.dumps = new Map(run.dumps);
  run.settings = new Map(run.config);
  for (const curve of run.curves.values()) {
    const first = curve.steps[0];
    if (curve.steps.length === 1) curve.steps = curve.values.map((_, place) => first + place);
  }
});

// What the reader has chosen. It outlives a view.
const smoothing = runs.some((run) => run.lastStep > 300) ? 0.9 : 0.6;
const state = { run: runs[0], smoothing, kind: null, group: null, prompt: null, search: "", sort: null };

/** Responses are parsed only when a view needs them. */
function groupsOf(run, kind) {
  if (!run.groups.has(kind)) {
    const groups = run.dumps.has(kind) ? embedded(`groups-${run.index}-${kind}`) : [];
    for (const group of groups) {
      const scores = group.responses.map((response) => response.score).filter(isNumber);
      Object.assign(group, { kind, mean: mean(scores), spread: highest(scores) - lowest(scores) });
    }
    run.groups.set(kind, groups);
  }
  return run.groups.get(kind);
}

const isNumber = Number.isFinite;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const mean = (values) => (values.length ? sum(values) / values.length : null);
const highest = (values) => values.reduce((most, value) => Math.max(most, value), -Infinity);
const lowest = (values) => values.reduce((least, value) => Math.min(least, value), Infinity);
const distinct = (values) => [...new Set(values)];
const finalOf = (curve) => curve?.values.findLast(isNumber) ?? null;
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
  return fill(element, ...children);
}

function fill(element, ...children) {
  element.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const swatch = (background) => h("span.swatch", { style: { background } });
const badge = (run) => h(`span.badge.${run.status}`, capital(run.status));
const empty = (...children) => h("div.card.empty", children);
const section = (title, ...children) => h("section", h("h2", title), children);

function card(title, subtitle, ...children) {
  return h("div.card", h("h3", title), subtitle && h("div.subtitle", subtitle), children);
}

/** `options` are pairs of a value and its label. */
function select(ariaLabel, options, chosen, choose) {
  const items = options.map(([value, label]) => h("option", { selected: value === chosen }, label));
  return h("select", { ariaLabel, onchange: (event) => choose(options[event.target.selectedIndex][0]) }, items);
}

function searchBox(placeholder, value, search) {
  let timer;
  const oninput = (event) => {
    clearTimeout(timer);
    timer = setTimeout(search, 150, event.target.value);
  };
  return h("input", { type: "search", placeholder, ariaLabel: placeholder, value, oninput });
}

function matcher(text) {
  return new RegExp(text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"), "i");
}

/** A long list is made a part at a time. */
function growing(items, draw, size = 100, from = 0) {
  const left = items.length - from - size;
  const onclick = () => more.replaceWith(...growing(items, draw, size, from + size));
  const more = h("button.more", { onclick }, `Show more (${format(left)} left)`);
  return [...items.slice(from, from + size).map(draw), ...(left > 0 ? [more] : [])];
}

/** A list of which one item is open beside it. The arrow keys move through it. */
function chooser(items, chosen, draw, open) {
  const list = h("div.card.list");
  const item = (entry) => {
    const onclick = () => {
      list.querySelector(".chosen")?.classList.remove("chosen");
      button.classList.add("chosen");
      open(entry);
    };
    const button = h(entry === chosen ? "button.item.chosen" : "button.item", { onclick }, draw(entry));
    return button;
  };
  list.onkeydown = (event) => {
    const next = { ArrowDown: event.target.nextSibling, ArrowUp: event.target.previousSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
    next.click();
  };
  return fill(list, growing(items, item));
}
