// The browser of groups: a prompt's responses side by side.

const FILTERS = [
  { id: "all", label: "All groups", passes: () => true },
  { id: "differ", label: "Scores differ", passes: (group) => group.spread > 0 },
  { id: "equal", label: "Scores are equal", passes: (group) => group.spread === 0 },
  { id: "cut", label: "A response was cut off", passes: (group) => group.responses.some((response) => response.cut) },
];
const longestIn = (group) => highest(group.responses.map((response) => response.tokens || response.text.length));
// Groups are sorted by the values in `by`, in turn. The list shows the value in `shows`, or else the mean.
const ORDERS = [
  { id: "latest", label: "Latest first", sign: -1, by: (group) => [group.step] },
  { id: "earliest", label: "Earliest first", sign: 1, by: (group) => [group.step] },
  { id: "highest", label: "Highest score", sign: -1, by: (group) => [group.best, group.mean, group.step], shows: "best" },
  { id: "lowest", label: "Lowest score", sign: 1, by: (group) => [group.worst, group.mean, -group.step], shows: "worst" },
  { id: "highest-mean", label: "Highest mean", sign: -1, by: (group) => [group.mean] },
  { id: "lowest-mean", label: "Lowest mean", sign: 1, by: (group) => [group.mean] },
  { id: "spread", label: "Widest spread", sign: -1, by: (group) => [group.spread], shows: "spread" },
  { id: "longest", label: "Longest response", sign: -1, by: (group) => [longestIn(group)] },
];
// A new list starts at its top.
const NEW_GROUP_LIST = { group: null, "from.group": null, "more.group": null, "more.responses": null };
const MOST_MARKS = 200;
const LONGEST_CHIP = 80;
const ENDINGS = new Map([["turn_limit", "Turn limit"], ["malformed_call", "Malformed call"]]);

const questionOf = (group) => group.messages.at(-1)[1].slice(0, 200);

function noDumps() {
  const keys = [h("code", "trainer.rollout_data_dir"), " or ", h("code", "trainer.validation_data_dir")];
  return empty("This run has no dumps here. A run saves its responses when it is given ", keys, ".");
}

const sampleNotes = (notes) => notes.filter(Boolean).map((note) => h("p.sampled", note));

/** Sort by one of the orders. What lacks a value comes last. */
function sortedBy({ by, sign }, items) {
  const compare = ([one], [other]) => one.reduce((order, value, place) => order || compareValues(value, other[place], sign), 0);
  return items.map((item) => [by(item), item]).sort(compare).map(([, item]) => item);
}

/** Open the responses tab at a `place`. The reader's search and filter stay, unless they hide all the `wanted` groups. */
function showGroups(run, wanted, place) {
  const unhiding = wanted.length > 0 && !matching(wanted).length && { "search.responses": null, filter: null };
  go({ tab: "responses", ...(runs.length > 1 && { run: run.name }), ...NEW_GROUP_LIST, source: null, ...unhiding, ...place });
}

const showGroup = (run, group) => showGroups(run, [group], { kind: group.kind, step: group.step, group: group.id });

/** Open the responses behind a metric's value at a step. */
function showStep(run, step, metric) {
  const kind = /^(val-|dumps\/validation\/|timing_s\/testing$)/.test(metric) ? "validation" : "training";
  const all = groupsOf(run, kind);
  const isMeasured = (source) => ["core", "aux"].some((part) => metric.startsWith(`val-${part}/${source}/`));
  const [source = null] = sourcesIn(all).filter(isMeasured).sort((one, other) => other.length - one.length);
  const shownStep = nearest(all, step)?.step;
  const wanted = all.filter((group) => group.step === shownStep && (source === null || group.source === source));
  showGroups(run, wanted, { kind, step, source });
}

function highlighted(text, search) {
  if (!search) return text;
  const pieces = text.split(new RegExp(`(${matcher(search).source})`, "i"));
  const marked = pieces.slice(0, 2 * MOST_MARKS).map((piece, index) => (index % 2 ? h("mark", piece) : piece));
  return [marked, pieces.slice(2 * MOST_MARKS).join("")];
}

function promptCard(group, heading, search) {
  const field = (label, text) => text !== null && h("div.field", h("span", label), h("pre", highlighted(text, search)));
  return h(
    "div.card.prompt",
    h("h3", heading),
    group.messages.map(([role, text]) => field(role ?? "prompt", text)),
    group.images > 0 && h("i.blank", `This prompt has ${count(group.images, "image")}, which the report does not show.`),
    field("reference", group.truth),
    field("extra_info", group.extra),
  );
}

/** An episode's messages, calls and results, in order. */
function conversation(blocks, search) {
  const block = ([style, label, text]) => h(`div.block.${style}`, h("span", highlighted(label, search)), h("pre", highlighted(text, search)));
  return h("div.conversation", blocks.map(block));
}

function responseBody(response, search) {
  if (response.conversation) return conversation(response.conversation, search);
  return response.text ? h("pre", highlighted(response.text, search)) : h("i.blank", "Empty response");
}

function responseCard(group, response, search) {
  const lead = response.advantage ?? (group.spread > 0 ? response.score - group.mean : 0);
  const verdict = lead > 0 ? ".good" : lead < 0 ? ".bad" : "";
  const fact = (label, value) => h("span", h("small", label), value);
  const part = ([name, value]) => h("span.chip", `${name} `, h("b", typeof value === "string" ? value : format(value)));
  // Such as a judge's reasoning.
  const isProse = ([, value]) => typeof value === "string" && (value.length > LONGEST_CHIP || value.includes("\n"));
  const prose = ([name, value]) => h("details", h("summary.note", name), h("pre", value));
  const chips = response.parts.filter((item) => !isProse(item));
  return h(
    `div.card.response${verdict}`,
    h(
      "div.facts",
      fact("score", h("b.score", format(response.score))),
      response.old !== null && fact("was", h("b", format(response.old))),
      response.advantage !== null && fact("advantage", h(`b.advantage${verdict}`, signed(response.advantage))),
      response.tokens > 0 && fact("tokens", h("b", format(response.tokens))),
      response.cut && h("span.badge.unfinished", "Cut off"),
      ENDINGS.has(response.ending) && h("span.badge.unfinished", ENDINGS.get(response.ending)),
    ),
    responseBody(response, search),
    response.sequences > 1 && h("i.note", `This episode has ${count(response.sequences, "sequence")}. Only its last conversation is shown.`),
    chips.length > 0 && h("div.chips", chips.map(part)),
    response.parts.filter(isProse).map(prose),
  );
}

function responseCards(name, group, search) {
  const best = group.responses.toSorted((one, other) => compareValues(one.score, other.score, -1));
  return h("div.responses", { key: group.moment }, growing(name, best, (response) => responseCard(group, response, search), 64));
}

function groupDetail(run, group) {
  const facts = [`Step ${group.step}`, group.source, group.uid && `group ${group.uid}`].filter(Boolean).join(" · ");
  const follow = h("button.action", { onclick: () => showPrompt(group) }, "Follow this prompt");
  const search = searchOf("responses");
  const cards = [promptCard(group, [h("span", facts), follow], search), responseCards("responses", group, search)];
  return h("div.detail", { key: `${run.index} ${group.kind} ${group.id}` }, cards);
}

function groupItem(group, { shows = "mean" }, low, high) {
  const dot = (score) => h("i", { style: { opacity: 0.15 + (0.85 * (score - low)) / (high - low || 1) } });
  const dots = h("span.dots", group.scores.slice(0, 16).map(dot));
  const value = h("b", h("small", `${shows} `), format(group[shows]));
  return [h("div", h("span", `Step ${group.step}`), dots, value), h("p", questionOf(group))];
}

function holds(group, pattern) {
  const textsOf = (response) => response.conversation?.flatMap(([, label, text]) => [label, text]) ?? response.text;
  const texts = [...group.messages.map(([, text]) => text), ...group.responses.flatMap(textsOf)];
  return [...texts, group.truth, group.uid, group.extra].some((text) => text && pattern.test(text));
}

/** The groups that the reader's filter and search leave. */
function matching(groups) {
  const [{ passes }, search] = [optionOf("filter", FILTERS), searchOf("responses")];
  const pattern = matcher(search);
  return groups.filter((group) => passes(group) && (!search || holds(group, pattern)));
}

const sourcesIn = (groups) => distinct(groups.map((group) => group.source)).filter((source) => source !== null);

/** The step that the state names, or the nearest that has groups. Null stands for all. */
function chosenStep(groups, kind) {
  const wanted = numberOf("step", 0, 1e8);
  const step = wanted === null ? null : (nearest(groups, wanted)?.step ?? wanted);
  if (step !== wanted) fallBack(`The page has no ${kind} responses of this run at step ${wanted}. Showing step ${step}, the nearest.`, { step });
  return step;
}

/** The group that the state names, or its prompt at the nearest step, or the first. */
function chosenGroup(groups) {
  const wanted = asked("group");
  const exact = wanted === null ? groups[0] : groups.find((group) => group.id === wanted);
  if (exact) return exact;
  const [step, prompt] = wanted.split("-");
  const similar = nearest(groups.filter((group) => group.prompt === prompt), Number(step));
  const shown = similar ? `its prompt at step ${similar.step}` : "the first";
  fallBack(`The chosen group is not in this list. Showing ${shown}.`, { group: similar?.id ?? null });
  return similar ?? groups[0];
}

function responsesView() {
  const run = currentRun();
  if (!run.dumps.size) return noDumps();
  const kinds = [...run.dumps.keys()].map((id) => ({ id, label: capital(id) }));
  const kind = optionOf("kind", kinds, "This run has no dumps of the kind").id;
  const all = groupsOf(run, kind);
  const steps = [{ id: null, label: "All steps" }, ...distinct(all.map((group) => group.step)).map((id) => ({ id, label: `Step ${id}` }))];
  const sources = [{ id: null, label: "All sources" }, ...sourcesIn(all).map((id) => ({ id, label: id }))];
  const [step, source] = [chosenStep(all, kind), optionOf("source", sources, "These responses have no source").id];
  const order = optionOf("order", ORDERS);
  const isInPlace = (group) => (step === null || group.step === step) && (source === null || group.source === source);
  const groups = sortedBy(order, matching(all.filter(isInPlace)));
  const scores = all.flatMap((group) => group.scores);
  const [low, high] = [lowest(scores), highest(scores)];
  const chosen = groups.length > 0 && chosenGroup(groups);
  const list = chosen && chooser("group", groups, chosen, (group) => groupItem(group, order, low, high), NEW_GROUP_LIST);
  return [
    h(
      "div.toolbar",
      searchBox("responses", "Search prompts and responses", NEW_GROUP_LIST),
      select("kind", kinds, kind, NEW_GROUP_LIST),
      select("step", steps, step, NEW_GROUP_LIST),
      sources.length > 2 && select("source", sources, source, NEW_GROUP_LIST),
      select("filter", FILTERS, optionOf("filter", FILTERS).id, NEW_GROUP_LIST),
      select("order", ORDERS, order.id, NEW_GROUP_LIST),
      h("span.tally", count(groups.length, "group")),
    ),
    sampleNotes([run.dumps.get(kind)]),
    chosen ? h("div.split", list, groupDetail(run, chosen)) : empty("No group matches."),
  ];
}
