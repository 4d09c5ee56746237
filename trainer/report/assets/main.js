// The header, and the choice of a view by the address.

const VIEWS = new Map([
  ["overview", overviewView],
  ["metrics", metricsView],
  ["responses", responsesView],
  ["prompts", promptsView],
  ["config", configView],
]);

function go(view) {
  location.hash = view;
}

function heading() {
  const shared = (key) => {
    const values = distinct(runs.map((run) => run.settings.get(key)).filter(Boolean));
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
    runs.length === 1 ? badge(runs[0]) : h("span.badge", count(runs.length, "run")),
    h("span.about", facts.filter(Boolean).join(" · ")),
  );
}

function gapsNotice() {
  const gaps = runs.flatMap((run) => run.gaps.map((gap) => (runs.length > 1 ? `${run.name}: ${gap}` : gap)));
  return gaps.length > 0 && h("div.notice.gaps", h("b", "This report is partial."), growing(gaps, (gap) => h("div", gap), 4));
}

function render() {
  const view = VIEWS.has(location.hash.slice(1)) ? location.hash.slice(1) : "overview";
  const tab = (name) => h("a", { href: `#${name}`, ariaCurrent: name === view ? "page" : null }, capital(name));
  const picker = select("run", runs.map((run) => [run, run.name]), state.run, (run) => render((state.run = run)));
  const tabs = h("nav", [...VIEWS.keys()].map(tab), runs.length > 1 && view !== "metrics" && h("label.control", "Run", picker));
  const thinned = report.thinnedTo && `Long curves are thinned to ${count(report.thinnedTo, "point")}, with their extremes. Raise --max-mb for more.`;
  undrawn.disconnect();
  fill(document.querySelector("header"), heading(), tabs);
  const showsCurves = view === "overview" || view === "metrics";
  fill(document.querySelector("main"), gapsNotice(), showsCurves && sampleNotes([thinned]), VIEWS.get(view)());
}

addEventListener("hashchange", () => {
  render();
  scrollTo(0, 0);
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
render();
