// One prompt followed over time, through training and validation.

const PROMPT_ORDERS = [
  { id: "seen", label: "Most often seen", sign: -1, by: (prompt) => [prompt.groups.length, prompt.change] },
  { id: "improved", label: "Most improved", sign: -1, by: (prompt) => [prompt.change] },
  { id: "worsened", label: "Most worsened", sign: 1, by: (prompt) => [prompt.change] },
  { id: "lowest", label: "Lowest final score", sign: 1, by: (prompt) => [prompt.ends.at(-1).mean] },
];
// What belongs to one prompt is forgotten with it.
const NEW_PROMPT = { left: null, right: null, "zoom.prompt": null, "more.left": null, "more.right": null };
const NEW_PROMPT_LIST = { ...NEW_PROMPT, prompt: null, "from.prompt": null, "more.prompt": null };

const asks = (group, pattern) => group.messages.some(([, text]) => pattern.test(text));

/** Open a group's prompt. The reader's search stays, unless it hides that prompt. */
function showPrompt(group) {
  const unhiding = !asks(group, matcher(searchOf("prompts"))) && { "search.prompts": null };
  go({ tab: "prompts", ...NEW_PROMPT_LIST, ...unhiding, prompt: group.prompt });
}

/**
 * The two groups between which a prompt's change is measured, or its last where there are no such two.
 * Both have scores and are of one kind, since validation samples differently from training.
 */
function endsOf(groups) {
  const scored = groups.filter((group) => group.mean !== null);
  const pairs = [...groupedBy(scored, (group) => group.kind).values()].map((ofKind) => [ofKind[0], ofKind.at(-1)]);
  const span = ([first, last]) => last.step - first.step;
  const [widest] = pairs.filter(span).sort((one, other) => span(other) - span(one));
  return widest ?? [scored.at(-1) ?? groups.at(-1)];
}

function promptsOf(run) {
  const all = () => [...run.dumps.keys()].flatMap((kind) => groupsOf(run, kind)).sort((one, other) => one.step - other.step);
  run.prompts ??= [...groupedBy(all(), (group) => group.prompt)].map(([id, groups]) => {
    const ends = endsOf(groups);
    return { id, groups, ends, change: ends.length > 1 ? ends[1].mean - ends[0].mean : null };
  });
  return run.prompts;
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
    const customdata = ofKind.map((group) => group.moment);
    return [dots, { ...means, customdata, name: kind, mode: "lines+markers", line: { color: shade, width: 2 } }];
  });
}

/** One side of the comparison of two steps: the group that the state names, or the nearest, or `usual`. */
function momentColumn(side, groups, usual) {
  const wanted = asked(side);
  let group = wanted === null ? usual : groups.find(({ moment }) => moment === wanted);
  if (!group) {
    const [kind, step] = wanted.split("-");
    group = nearest(groups.filter((other) => other.kind === kind), Number(step)) ?? usual;
    fallBack(`The page does not have this prompt at ${quoted(wanted)}. Showing ${group.kind} step ${group.step}.`, { [side]: group.moment });
  }
  const options = groups.map(({ moment, step, kind, mean }) => ({ id: moment, label: `Step ${step} · ${kind} · mean ${format(mean)}` }));
  return h("div.moment", select(side, options, group.moment, {}, `${side} moment`), responseCards(side, group, ""));
}

function promptDetail(run, { id, groups }) {
  const figure = () => ({ traces: historyTraces(groups), xaxis: stepAxis(groups.map((group) => group.step)) });
  // A sample may lack some of the times that the run saw it.
  const isSampled = [...run.dumps.values()].some(Boolean);
  const facts = [groups[0].source, `seen ${isSampled ? "at least " : ""}${count(groups.length, "time")}`].filter(Boolean).join(" · ");
  const hint = "The line is the group's mean. Click a step to read its responses on the right.";
  return h(
    "div.detail",
    { key: id },
    promptCard(groups[0], facts, ""),
    groups.length > 1 && card("Score by step", hint, plot("prompt", figure, (point) => go({ right: point.customdata }))),
    h("div.moments", momentColumn("left", groups, groups[0]), groups.length > 1 && momentColumn("right", groups, groups.at(-1))),
  );
}

function promptItem({ groups, ends, change }) {
  const steps = `${ends[0].kind} ${ends.length > 1 ? "steps" : "step"} ${ends.map((group) => group.step).join(" → ")}`;
  const scores = h(`b${change > 0 ? ".good" : change < 0 ? ".bad" : ""}`, ends.map((group) => format(group.mean)).join(" → "));
  return [h("div", h("span", `${groups.length}× · ${steps}`), scores), h("p", questionOf(groups[0]))];
}

function chosenPrompt(prompts) {
  const prompt = prompts.find(({ id }) => id === asked("prompt"));
  if (!prompt && asked("prompt") !== null) fallBack("The chosen prompt is not in this list. Showing the first.", NEW_PROMPT_LIST);
  return prompt ?? prompts[0];
}

function promptsView() {
  const run = currentRun();
  if (!run.dumps.size) return noDumps();
  const [order, pattern] = [optionOf("prompt.order", PROMPT_ORDERS, "There is no order"), matcher(searchOf("prompts"))];
  const prompts = sortedBy(order, promptsOf(run).filter(({ groups }) => asks(groups[0], pattern)));
  const chosen = prompts.length > 0 && chosenPrompt(prompts);
  return [
    h(
      "div.toolbar",
      searchBox("prompts", "Search prompts", NEW_PROMPT_LIST),
      select("prompt.order", PROMPT_ORDERS, order.id, NEW_PROMPT_LIST, "order"),
      h("span.tally", count(prompts.length, "prompt")),
    ),
    sampleNotes([...run.dumps.values()]),
    chosen ? h("div.split", chooser("prompt", prompts, chosen, promptItem, NEW_PROMPT), promptDetail(run, chosen)) : empty("No prompt matches."),
  ];
}
