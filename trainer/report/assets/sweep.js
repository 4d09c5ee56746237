// The table of several runs: the keys in which they differ, and their results.

/** The shortest ending of a key that no other differing key has. */
function shortKey(key) {
  const words = key.split(".");
  const endings = words.map((_, index) => words.slice(-index - 1).join("."));
  const isOwn = (ending) => report.differing.every((other) => other === key || !`.${other}`.endsWith(`.${ending}`));
  return endings.find(isOwn) ?? key;
}

function runColumns() {
  const setting = (key) => ({ title: shortKey(key), hint: key, isKey: true, value: (run) => run.settings.get(key) });
  const result = (title, name, note, pick) => ({
    title,
    note,
    hint: name,
    isRanked: true,
    value: (run) => (run.curves.get(name)?.count ? pick(run.curves.get(name)) : null),
  });
  const bestOf = (curve) => highest(curve.values.filter(isNumber));
  const results = (title, name) => [result(title, name, "final", finalOf), result(title, name, "best", bestOf)];
  const columns = [
    ...report.differing.map(setting),
    ...VALIDATIONS.flatMap((name) => results(validationLabel(name), name)),
    ...results("Reward", REWARD),
    { title: "Length", note: "final", value: (run) => finalOf(run.curves.get("response_length/mean")) },
    { title: "Step", value: (run) => run.lastStep },
    { title: "Time", value: (run) => run.curves.get("timing_s/step")?.sum, show: duration },
    { title: "Warnings", value: (run) => run.warnings.length },
  ];
  return columns.filter((column) => runs.some((run) => (column.value(run) ?? null) !== null));
}

/** Numbers by size, also where they are given as text. What is missing comes last either way. */
function compareValues(one, other, direction) {
  if ((one ?? null) === null || (other ?? null) === null) return ((one ?? null) === null) - ((other ?? null) === null);
  return direction * (isNumber(one - other) ? one - other : String(one).localeCompare(other, "en", { numeric: true }));
}

function runsTable(redrawCurves) {
  const columns = [{ title: "Run", value: (run) => run.name }, { title: "Status", value: (run) => run.status }, ...runColumns()];
  const table = h("table.runs");
  const heading = (column, index) => {
    const direction = state.sort?.index === index ? state.sort.direction : 0;
    const onclick = () => {
      state.sort = { index, direction: -direction || (column.isRanked ? -1 : 1) };
      draw();
    };
    const ariaSort = ["descending", "none", "ascending"][direction + 1];
    const label = h("button", { title: column.hint ?? "" }, column.title, column.note && h("small", column.note));
    return h(index < 2 || column.isKey ? "th" : "th.number", { ariaSort, onclick }, label);
  };
  const cell = (run, column) => {
    const value = column.value(run);
    if (column.isKey) return h("td.code", value ?? "–");
    const values = runs.map(column.value).filter(isNumber);
    const isBest = column.isRanked && value === highest(values) && value > lowest(values);
    return h(isBest ? "td.number.best" : "td.number", (column.show ?? format)(value));
  };
  const row = (run) => {
    const onchange = (event) => {
      run.shown = event.target.checked;
      redrawCurves();
    };
    const box = h("input", { type: "checkbox", checked: run.shown, onchange, style: { accentColor: run.color } });
    return h("tr", h("td", h("label", box, run.name)), h("td", badge(run)), columns.slice(2).map((column) => cell(run, column)));
  };
  const draw = () => {
    const { index, direction } = state.sort ?? {};
    const byColumn = (one, other) => compareValues(columns[index].value(one), columns[index].value(other), direction);
    fill(table, h("thead", h("tr", columns.map(heading))), h("tbody", (state.sort ? runs.toSorted(byColumn) : runs).map(row)));
  };
  draw();
  return h("div.card.table", table);
}
