// The table of several runs: the keys in which they differ, and their results.

/** The shortest ending of a key that no other differing key has. */
function shortKey(key) {
  const words = key.split(".");
  const endings = words.map((_, index) => words.slice(-index - 1).join("."));
  const isOwn = (ending) => report.differing.every((other) => other === key || !`.${other}`.endsWith(`.${ending}`));
  return endings.find(isOwn) ?? key;
}

function runColumns() {
  const setting = (key) => ({ id: key, title: shortKey(key), hint: key, isKey: true, value: (run) => run.settings.get(key) });
  const result = (title, name, note, pick) => ({
    id: `${name}.${note}`,
    title,
    note,
    hint: name,
    isRanked: true,
    value: (run) => (run.curves.get(name)?.count ? pick(run.curves.get(name)) : null),
    remark: (run) => note === "final" && earlierStepNote(run, run.curves.get(name)),
  });
  const bestOf = (curve) => highest(curve.values.filter(isNumber));
  const results = (title, name) => [result(title, name, "final", finalOf), result(title, name, "best", bestOf)];
  const columns = [
    ...report.differing.map(setting),
    ...validationsIn(metricsOf(runs)).flatMap((name) => results(validationLabel(name), name)),
    ...results("Reward", REWARD),
    { ...result("Length", "response_length/mean", "final", finalOf), isRanked: false },
    { id: "step", title: "Step", value: (run) => run.lastStep },
    { id: "time", title: "Time", note: "in steps", value: (run) => run.curves.get("timing_s/step")?.sum, show: duration },
    { id: "warnings", title: "Warnings", value: (run) => run.warnings.length },
  ];
  return columns.filter((column) => runs.some((run) => (column.value(run) ?? null) !== null));
}

/** Numbers by size, also where they are given as text. What is missing comes last either way. */
function compareValues(one, other, direction) {
  if ((one ?? null) === null || (other ?? null) === null) return ((one ?? null) === null) - ((other ?? null) === null);
  return direction * (isNumber(one - other) ? one - other : String(one).localeCompare(other, "en", { numeric: true }));
}

const DIRECTIONS = [
  { id: "ascending", label: "Ascending", sign: 1 },
  { id: "descending", label: "Descending", sign: -1 },
];

/** A hidden run keeps its row, so that it can be brought back, but does not compete for the best result. */
function runsTable() {
  const columns = [
    { id: "run", title: "Run", value: (run) => run.name },
    { id: "status", title: "Status", value: (run) => run.status },
    ...runColumns(),
  ];
  const shown = shownRuns();
  const sorted = optionOf("sort", [{ id: null, label: "Unsorted" }, ...columns], "The table has no column");
  const direction = optionOf("direction", DIRECTIONS);
  const heading = (column, index) => {
    const ariaSort = column === sorted ? direction.id : "none";
    const descends = column === sorted ? direction.sign > 0 : column.isRanked;
    const onclick = () => go({ sort: column.id, direction: descends ? "descending" : null });
    const label = h("button", { title: column.hint ?? "" }, column.title, column.note && h("small", column.note));
    return h(index < 2 || column.isKey ? "th" : "th.number", { ariaSort, onclick }, label);
  };
  const cell = (run, column) => {
    const value = column.value(run);
    if (column.isKey) return h("td.code", value ?? "–");
    const values = shown.map(column.value).filter(isNumber);
    const isBest = column.isRanked && shown.includes(run) && value === highest(values) && value > lowest(values);
    return h(isBest ? "td.number.best" : "td.number", (column.show ?? format)(value), column.remark?.(run));
  };
  const row = (run) => {
    const onchange = ({ target }) => {
      const hide = runs.filter((other) => (other === run ? !target.checked : !isShown(other))).map((other) => other.name);
      go({ hide, ...(asked("run") === inAddress(run.name) && !target.checked && { run: null }) });
    };
    const box = h("input", { type: "checkbox", checked: isShown(run), onchange, style: { accentColor: run.color } });
    const cells = [h("td", h("label", box, run.name)), h("td", badge(run)), columns.slice(2).map((column) => cell(run, column))];
    return h(isShown(run) ? "tr.run" : "tr.run.hidden", { key: run.index }, cells);
  };
  const byColumn = (one, other) => compareValues(sorted.value(one), sorted.value(other), direction.sign);
  const rows = (sorted.value ? runs.toSorted(byColumn) : runs).map(row);
  return h("div.table.card", h("table.runs", h("thead", h("tr", columns.map(heading))), h("tbody", rows)));
}
