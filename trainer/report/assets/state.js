// The view's state: all that the reader has chosen. It lives in the address, as `#tab?name=value&...`.
// Controls change it only through `go`, and the page is drawn from it alone.

const STATE_NAMES = new Set([
  ...["run", "hide", "sort", "direction", "smoothing"],
  ...["kind", "step", "source", "filter", "order", "group"],
  ...["prompt.order", "prompt", "left", "right", "keys"],
  ...["search.metrics", "search.responses", "search.prompts", "search.config"],
]);
// Each chart has a zoom, and each long list a part that is drawn.
const isStateName = (name) => STATE_NAMES.has(name) || /^(zoom|from|more)\./.test(name);
// Browsers refuse more than about ten changes of the address a second.
const ADDRESS_INTERVAL_MS = 110;
const TYPING_PAUSE_MS = 150;
const LONGEST_SEARCH = 5000;

const state = { tab: "overview", values: new URLSearchParams() };
// What the address asks for and the page lacks, as found by the current drawing.
let fallbacks = [];
// The gesture that made the history's current entry, and the work that waits for it to pause.
const entry = { gesture: null, writtenAt: 0, writing: null, drawing: null };

function readAddress() {
  const [tab, ...query] = location.hash.slice(1).split("?");
  Object.assign(state, { tab: tab || "overview", values: new URLSearchParams(query.join("?")) });
  clearTimeout(entry.writing);
  Object.assign(entry, { gesture: null, writing: null });
}

const addressOf = (tab) => `#${tab}${state.values.size ? `?${state.values}` : ""}`;

function writeAddress(method) {
  clearTimeout(entry.writing);
  Object.assign(entry, { writing: null, writtenAt: performance.now() });
  history[method](null, "", location.href.split("#")[0] + addressOf(state.tab));
}

/**
 * Change the state and the address. A value may be a list, and null removes it.
 * Successive changes of one `gesture`, such as typing a word, share an entry in the history.
 */
function record({ tab = state.tab, ...changes }, gesture = null) {
  const continues = gesture !== null && gesture === entry.gesture;
  if (!continues && entry.writing) writeAddress("replaceState");
  const before = addressOf(state.tab);
  state.tab = tab;
  for (const [name, value] of Object.entries(changes)) {
    if (Array.isArray(value) || value === null) state.values.delete(name);
    if (Array.isArray(value)) value.forEach((item) => state.values.append(name, item));
    else if (value !== null) state.values.set(name, value);
  }
  if (continues) {
    clearTimeout(entry.writing);
    if (performance.now() - entry.writtenAt > ADDRESS_INTERVAL_MS) writeAddress("replaceState");
    else entry.writing = setTimeout(writeAddress, ADDRESS_INTERVAL_MS, "replaceState");
  } else if (addressOf(tab) !== before) {
    entry.gesture = gesture;
    writeAddress("pushState");
  }
}

/** `record` a change, and show it. */
function go(changes, gesture = null) {
  const before = state.tab;
  record(changes, gesture);
  if (state.tab !== before) scrollTo(0, 0);
  render();
}

const asked = (name) => state.values.get(name);
/** An address cannot hold half of a surrogate pair, but a name can. */
const inAddress = (value) => (value === null ? null : String(value).toWellFormed());
const quoted = (text) => `“${text.length > 60 ? `${text.slice(0, 60)}…` : text}”`;

/** Say that the page shows something else than was asked for. The state stays, since another run may have it. */
function fallBack(text, accepted) {
  if (!fallbacks.some((fallback) => fallback.text === text)) fallbacks.push({ text, accepted });
}

/** The option that the state names, or else the first. An option has an `id` and a `label`. */
function optionOf(name, options, lack = `There is no ${name}`) {
  const wanted = asked(name);
  const option = options.find(({ id }) => inAddress(id) === wanted);
  if (wanted !== null && !option) fallBack(`${lack} ${quoted(wanted)}. Showing ${quoted(options[0].label)}.`, { [name]: null });
  return option ?? options[0];
}

function numberOf(name, least, most) {
  const wanted = asked(name);
  if (wanted === null) return null;
  if (wanted.trim() && Number(wanted) >= least && Number(wanted) <= most) return Number(wanted);
  fallBack(`The address's ${name} ${quoted(wanted)} is ignored: it must be from ${format(least)} to ${format(most)}.`, { [name]: null });
  return null;
}

function searchOf(tab) {
  const [name, text] = [`search.${tab}`, asked(`search.${tab}`) ?? ""];
  if (text.length <= LONGEST_SEARCH) return text;
  fallBack(`The address's search is ignored: it has over ${count(LONGEST_SEARCH, "character")}.`, { [name]: null });
  return "";
}

const isShown = (run) => !state.values.getAll("hide").includes(inAddress(run.name));
const shownRuns = () => runs.filter(isShown);
const runOptions = () => shownRuns().map((run) => ({ id: run.name, label: run.name, run }));
const currentRun = () => optionOf("run", runOptions(), "The comparison has no run").run;

function checkAddress() {
  for (const name of distinct(state.values.keys()).filter((name) => !isStateName(name))) {
    fallBack(`The address's ${quoted(name)} means nothing here.`, { [name]: null });
  }
  const [hidden, names] = [state.values.getAll("hide"), runs.map((run) => inAddress(run.name))];
  for (const name of hidden.filter((name) => !names.includes(name))) {
    fallBack(`There is no run ${quoted(name)} to hide.`, { hide: hidden.filter((other) => names.includes(other)) });
  }
}
