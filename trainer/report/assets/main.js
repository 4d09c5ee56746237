// The header, and the drawing of the page from the state.

const VIEWS = new Map([
  ["overview", overviewView],
  ["metrics", metricsView],
  ["responses", responsesView],
  ["prompts", promptsView],
  ["config", configView],
]);
const MOST_FALLBACKS = 4;

function heading() {
  const shown = shownRuns();
  const shared = (key) => {
    const values = distinct(shown.map((run) => run.settings.get(key)).filter(Boolean));
    return values.length === 1 && values[0];
  };
  const folder = runs[0].folder.slice(0, -runs[0].name.length - 1);
  const title = runs.length === 1 ? runs[0].name : folder.split("/").at(-1) || "Runs";
  const isEvaluation = shared("trainer.val_only") === "true";
  const facts = [
    shared("actor_rollout_ref.model.path"),
    !isEvaluation && shared("algorithm.adv_estimator"),
    `as of ${report.made}`,
  ];
  document.title = `${title} · Cohort`;
  return h(
    "div.heading",
    h("span.brand", h("span.logo", h("i"), h("i"), h("i"), h("i")), "Cohort"),
    h("h1", { title: runs.length === 1 ? runs[0].folder : folder }, title),
    runs.length === 1 ? badge(runs[0]) : h("span.badge", shown.length < runs.length && `${shown.length} of `, count(runs.length, "run")),
    h("span.about", facts.filter(Boolean).join(" · ")),
  );
}

function gapsNotice() {
  const gaps = shownRuns().flatMap((run) => run.gaps.map((gap) => (runs.length > 1 ? `${run.name}: ${gap}` : gap)));
  return gaps.length > 0 && h("div.notice.gaps", h("b", "This report is partial."), growing("gaps", gaps, (gap) => h("div", gap), 4));
}

function fallbackNotice() {
  const onclick = () => go(Object.assign({}, ...fallbacks.map((fallback) => fallback.accepted)));
  const lines = fallbacks.slice(0, MOST_FALLBACKS).map(({ text }) => h("div", text));
  const rest = fallbacks.length > MOST_FALLBACKS && h("div", `And ${format(fallbacks.length - MOST_FALLBACKS)} more.`);
  return lines.length > 0 && h("div.fallbacks.notice", h("div", { role: "status" }, lines, rest), h("button.action", { onclick }, "Dismiss"));
}

function navigation(current) {
  const link = (tab) => {
    const onclick = (event) => {
      // These open the link elsewhere.
      if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
      event.preventDefault();
      go({ tab });
    };
    return h("a", { href: addressOf(tab), ariaCurrent: tab === current ? "page" : null, onclick }, capital(tab));
  };
  const hasPicker = runs.length > 1 && shownRuns().length > 0 && current !== "metrics";
  return h("nav", [...VIEWS.keys()].map(link), hasPicker && h("label.control", "Run", select("run", runOptions(), currentRun().name)));
}

function viewOf(tab) {
  if (!shownRuns().length) return [tab === "overview" && runsTable(), empty("Every run is hidden. Tick one in the overview's table.")];
  const thinned = report.thinnedTo && `Long curves are thinned to at most ${count(report.thinnedTo, "point")}, with their extremes. Raise --max-mb for more.`;
  return [["overview", "metrics"].includes(tab) && sampleNotes([thinned]), VIEWS.get(tab)()];
}

function render() {
  clearTimeout(entry.drawing);
  fallbacks = [];
  const tab = VIEWS.has(state.tab) ? state.tab : "overview";
  if (tab !== state.tab) fallBack(`There is no tab ${quoted(state.tab)}. Showing the overview.`, { tab });
  checkAddress();
  const focused = document.activeElement;
  const content = [gapsNotice(), h("div", { key: tab }, viewOf(tab))];
  redraw(document.querySelector("header"), h("header", heading()));
  redraw(document.querySelector("nav"), navigation(tab));
  redraw(document.querySelector("main"), h("main", fallbackNotice(), content));
  revealChosen();
  drawPlotsInView();
  // Where the focused control is gone, the keyboard goes on from what has taken its place.
  const successor = document.querySelector(".item.chosen") ?? document.querySelector("nav [aria-current]");
  if (focused && !focused.isConnected) successor.focus({ preventScroll: true });
}

function showAddress() {
  readAddress();
  render();
}

// Also after an edit of the address. The browser restores the page's scroll position itself.
addEventListener("popstate", showAddress);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
showAddress();
