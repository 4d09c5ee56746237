// The browser of groups: a prompt's responses side by side.

const FILTERS = [
  [() => true, "All groups"],
  [(group) => group.spread > 0, "Scores differ"],
  [(group) => group.spread === 0, "Scores are equal"],
  [(group) => group.responses.some((response) => response.cut), "A response was cut off"],
];
const longestIn = (group) => highest(group.responses.map((response) => response.tokens || response.text.length));
const ORDERS = [
  [(group) => -group.step, "Latest first"],
  [(group) => group.step, "Earliest first"],
  [(group) => -group.mean, "Highest score"],
  [(group) => group.mean, "Lowest score"],
  [(group) => -group.spread, "Widest spread"],
  [(group) => -longestIn(group), "Longest response"],
];
const MOST_MARKS = 200;

const questionOf = (group) => group.messages.at(-1)[1].slice(0, 200);

function noDumps() {
  const keys = [h("code", "trainer.rollout_data_dir"), " or ", h("code", "trainer.validation_data_dir")];
  return empty("This run has no dumps here. A run saves its responses when it is given ", keys, ".");
}

const sampleNotes = (notes) => notes.filter(Boolean).map((note) => h("p.sampled", note));

function showGroup(group) {
  Object.assign(state, { kind: group.kind, group, search: "" });
  go("responses");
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

function responseCard(group, response, search) {
  const lead = response.advantage ?? (group.spread > 0 ? response.score - group.mean : 0);
  const verdict = lead > 0 ? ".good" : lead < 0 ? ".bad" : "";
  const fact = (label, value) => h("span", h("small", label), value);
  const part = ([name, value]) => h("span.chip", `${name} `, h("b", typeof value === "string" ? value : format(value)));
  return h(
    `div.card.response${verdict}`,
    h(
      "div.facts",
      fact("score", h("b.score", format(response.score))),
      response.old !== null && fact("was", h("b", format(response.old))),
      response.advantage !== null && fact("advantage", h(`b.advantage${verdict}`, signed(response.advantage))),
      response.tokens > 0 && fact("tokens", h("b", format(response.tokens))),
      response.cut && h("span.badge.unfinished", "Cut off"),
    ),
    response.text ? h("pre", highlighted(response.text, search)) : h("i.blank", "Empty response"),
    response.parts.length > 0 && h("div.chips", response.parts.map(part)),
  );
}

function responseCards(group, search) {
  const best = group.responses.toSorted((one, other) => compareValues(one.score, other.score, -1));
  return h("div.responses", growing(best, (response) => responseCard(group, response, search), 64));
}

function groupDetail(group) {
  const facts = [`Step ${group.step}`, group.source, group.uid && `group ${group.uid}`].filter(Boolean).join(" · ");
  const follow = h("button.action", { onclick: () => showPrompt(group.prompt) }, "Follow this prompt");
  return [promptCard(group, [h("span", facts), follow], state.search), responseCards(group, state.search)];
}

function groupItem(group, low, high) {
  const scores = group.responses.map((response) => response.score).filter(isNumber);
  const dot = (score) => h("i", { style: { opacity: 0.15 + (0.85 * (score - low)) / (high - low || 1) } });
  const dots = h("span.dots", scores.sort((one, other) => other - one).slice(0, 16).map(dot));
  return [h("div", h("span", `Step ${group.step}`), dots, h("b", format(group.mean))), h("p", questionOf(group))];
}

function holds(group, pattern) {
  const texts = [...group.messages.map(([, text]) => text), ...group.responses.map((response) => response.text)];
  return [...texts, group.truth, group.uid, group.extra].some((text) => text && pattern.test(text));
}

function responsesView() {
  const kinds = [...state.run.dumps.keys()];
  if (!kinds.length) return noDumps();
  if (!kinds.includes(state.kind)) state.kind = kinds[0];
  const all = groupsOf(state.run, state.kind);
  const scores = all.flatMap((group) => group.responses.map((response) => response.score)).filter(isNumber);
  const [low, high] = [lowest(scores), highest(scores)];
  const chosen = { step: null, source: null, filter: FILTERS[0][0], order: ORDERS[0][0] };
  // A group that another view points to is shown among those of its step.
  if (all.includes(state.group)) chosen.step = state.group.step;
  const [body, tally] = [h("div"), h("span.tally")];
  const draw = () => {
    const pattern = matcher(state.search);
    const groups = all
      .filter((group) => ["step", "source"].every((name) => chosen[name] === null || group[name] === chosen[name]))
      .filter((group) => chosen.filter(group) && (!state.search || holds(group, pattern)))
      .sort((one, other) => chosen.order(one) - chosen.order(other));
    fill(tally, count(groups.length, "group"));
    if (!groups.length) return fill(body, empty("No group matches."));
    const first = groups.includes(state.group) ? state.group : groups[0];
    const detail = h("div.detail", groupDetail(first));
    const open = (group) => fill(detail, groupDetail(group));
    state.group = null;
    fill(body, h("div.split", chooser(groups, first, (group) => groupItem(group, low, high), open), detail));
  };
  const choice = (name, options) => select(name, options, chosen[name], (value) => draw((chosen[name] = value)));
  const valuesOf = (name) => distinct(all.map((group) => group[name])).filter((value) => value !== null);
  draw();
  return [
    h(
      "div.toolbar",
      searchBox("Search prompts and responses", state.search, (text) => draw((state.search = text))),
      select("kind", kinds.map((kind) => [kind, capital(kind)]), state.kind, (kind) => render((state.kind = kind))),
      choice("step", [[null, "All steps"], ...valuesOf("step").map((step) => [step, `Step ${step}`])]),
      valuesOf("source").length > 1 && choice("source", [[null, "All sources"], ...valuesOf("source").map((name) => [name, name])]),
      choice("filter", FILTERS),
      choice("order", ORDERS),
      tally,
    ),
    sampleNotes([state.run.dumps.get(state.kind)]),
    body,
  ];
}
