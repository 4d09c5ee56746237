// Every metric, in sections by the first part of its name.

function metricsView() {
  const all = metricsOf(shownRuns());
  if (!all.length) return empty("There are no metrics to show yet.");
  const pattern = matcher(searchOf("metrics"));
  const byPrefix = groupedBy(all.filter((name) => pattern.test(name)), (name) => name.split("/")[0]);
  const chart = (name) => curveCard(name, null, [[name, "value"]]);
  return [
    h("div.toolbar", searchBox("metrics", `Search ${count(all.length, "metric")}`), smoothingControl()),
    runs.length > 1 && legend(shownRuns().map((run) => ({ label: run.name, color: run.color }))),
    [...byPrefix].map(([prefix, names]) => section(prefix, prefix, h("div.grid", names.map(chart)))),
    !byPrefix.size && empty("No metric has that in its name."),
  ];
}
