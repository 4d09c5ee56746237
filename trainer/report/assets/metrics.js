// Every metric, in sections by the first part of its name.

function metricsView() {
  if (!metricNames.length) return empty("There are no metrics to show yet.");
  const charts = h("div");
  const prefixOf = (name) => name.split("/")[0];
  const chart = (name) => curveCard(name, null, [[name, "value"]]);
  const draw = (search) => {
    const pattern = matcher(search);
    const names = metricNames.filter((name) => pattern.test(name));
    const of = (prefix) => section(prefix, h("div.grid", names.filter((name) => prefixOf(name) === prefix).map(chart)));
    fill(charts, names.length ? distinct(names.map(prefixOf)).map(of) : empty("No metric has that in its name."));
  };
  draw("");
  const shown = runs.filter((run) => run.shown).map((run) => ({ label: run.name, color: run.color }));
  return [
    h("div.toolbar", searchBox(`Search ${count(metricNames.length, "metric")}`, "", draw), smoothingControl()),
    runs.length > 1 && legend(shown),
    charts,
  ];
}
