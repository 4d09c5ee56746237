// One prompt followed over time, through training and validation.

const PROMPT_ORDERS = [
  [(prompt) => -prompt.groups.length, "Most often seen"],
  [(prompt) => -prompt.change, "Most improved"],
  [(prompt) => prompt.change, "Most worsened"],
  [(prompt) => prompt.groups.at(-1).mean, "Lowest final score"],
];

function showPrompt(id) {
  state.prompt = id;
  go("prompts");
}

function promptsOf(run) {
  const byId = new Map();
  for (const group of [...run.dumps.keys()].flatMap((kind) => groupsOf(run, kind))) {
    if (!byId.has(group.prompt)) byId.set(group.prompt, []);
    byId.get(group.prompt).push(group);
  }
  return [...byId].map(([id, groups]) => {
    groups.sort((one, other) => one.step - other.step);
    return { id, groups, change: groups.at(-1).mean - groups[0].mean };
  });
}

function historyTraces(groups) {
  return distinct(groups.map((group) => group.kind)).flatMap((kind) => {
    const ofKind = groups.filter((group) => group.kind === kind);
    const shade = color(kind === "training" ? 0 : 2);
    const dots = {
      mode: "markers",
      x: ofKind.flatMap((group) => group.responses.map(() => group.step)),
      y: ofKind.flatMap((group) => group.responses.map((response) => response.score)),
      marker: { color: shade, size: 5, opacity: 0.25 },
      hoverinfo: "skip",
    };
    const means = { x: ofKind.map((group) => group.step), y: ofKind.map((group) => group.mean) };
    const customdata = ofKind.map((group) => groups.indexOf(group));
    return [dots, { ...means, customdata, name: kind, mode: "lines+markers", line: { color: shade, width: 2 } }];
  });
}

function promptDetail({ groups }) {
  const options = groups.map((group) => [group, `Step ${group.step} · ${group.kind} · mean ${format(group.mean)}`]);
  const [before, after] = [h("div.moment"), h("div.moment")];
  const show = (side, group) =>
    fill(side, select("moment", options, group, (other) => show(side, other)), responseCards(group, ""));
  show(before, groups[0]);
  show(after, groups.at(-1));
  const figure = () => ({ traces: historyTraces(groups), xaxis: stepAxis(groups.map((group) => group.step)) });
  const facts = [groups[0].source, `seen ${count(groups.length, "time")}`].filter(Boolean).join(" · ");
  const hint = "The line is the group's mean. Click a step to read its responses on the right.";
  return [
    promptCard(groups[0], facts, ""),
    groups.length > 1 && card("Score by step", hint, plot(figure, (point) => show(after, groups[point.customdata]))),
    h("div.moments", before, groups.length > 1 && after),
  ];
}

function promptItem({ groups, change }) {
  const kinds = distinct(groups.map((group) => group.kind)).join(", ");
  const ends = groups.length > 1 ? [groups[0], groups.at(-1)] : groups;
  const scores = h(`b${change > 0 ? ".good" : change < 0 ? ".bad" : ""}`, ends.map((group) => format(group.mean)).join(" → "));
  return [h("div", h("span", `${groups.length}× ${kinds}`), scores), h("p", questionOf(groups[0]))];
}

function promptsView() {
  if (!state.run.dumps.size) return noDumps();
  const all = promptsOf(state.run);
  const chosen = { search: "", order: PROMPT_ORDERS[0][0] };
  const [body, tally] = [h("div"), h("span.tally")];
  const draw = () => {
    const pattern = matcher(chosen.search);
    const prompts = all
      .filter(({ groups }) => groups[0].messages.some(([, text]) => pattern.test(text)))
      .sort((one, other) => chosen.order(one) - chosen.order(other) || other.change - one.change);
    fill(tally, count(prompts.length, "prompt"));
    if (!prompts.length) return fill(body, empty("No prompt matches."));
    // The one that another view points to goes to the top.
    const place = prompts.findIndex((prompt) => prompt.id === state.prompt);
    if (place > 0) prompts.unshift(...prompts.splice(place, 1));
    state.prompt = null;
    const detail = h("div.detail", promptDetail(prompts[0]));
    const open = (prompt) => fill(detail, promptDetail(prompt));
    fill(body, h("div.split", chooser(prompts, prompts[0], promptItem, open), detail));
  };
  draw();
  return [
    h(
      "div.toolbar",
      searchBox("Search prompts", "", (text) => draw((chosen.search = text))),
      select("order", PROMPT_ORDERS, chosen.order, (order) => draw((chosen.order = order))),
      tally,
    ),
    sampleNotes([...state.run.dumps.values()]),
    body,
  ];
}
