// The first view: how the run went.

const validationsIn = (names) => names.filter((name) => name.startsWith("val-core/") && name.includes("/mean@"));
const validationLabel = (name) => name.slice("val-core/".length);

// For each title, the first of these metrics that a run has.
const HEALTH = [
  ["Responses at the length limit", "response_length/clip_ratio"],
  ["KL from the reference", "actor/kl_loss", "actor/reward_kl_penalty"],
  ["Gradient norm", "actor/grad_norm"],
  ["Value loss", "critic/vf_loss"],
  ["Rollout engine's gap from the actor", "training/rollout_logprobs_diff_mean"],
  ["Tokens a second and worker", "perf/throughput"],
];

const PHASES = new Map([
  ["gen", "Sampling"],
  ["update_actor", "Actor update"],
  ["reward", "Reward"],
  ["old_log_prob", "Old log-probs"],
  ["ref", "Reference"],
  ["testing", "Validation"],
  ["save_checkpoint", "Checkpoints"],
  ["adv", "Advantages"],
  ["update_weights", "Weight sync"],
  ["values", "Values"],
  ["update_critic", "Critic update"],
]);
const AFTER_THE_STEP = ["testing", "save_checkpoint"];
const MOST_BARS = 50;
const MOST_DOTS = 1500;

function headline(title, ...names) {
  const name = names.find((name) => shownRuns().some((run) => run.curves.has(name)));
  return name && curveCard(title, name, [[name, title]]);
}

/** One run's related metrics share a chart. With several runs, the colours are the runs'. */
function related(title, subtitle, names, label) {
  if (runs.length > 1 || names.length === 1) {
    return names.slice(0, 4).map((name) => curveCard(names.length > 1 ? label(name) : title, name, [[name, label(name)]]));
  }
  const rest = names.length > COLORS.length && `, ${COLORS.length} of ${names.length}`;
  return curveCard(title, [subtitle, rest], names.slice(0, COLORS.length).map((name) => [name, label(name)]));
}

function headlineCards(metricNames) {
  const validations = validationsIn(metricNames);
  // A reward's `score` is the headline again.
  const all = metricNames.filter((name) => /^reward\/(?!score\/mean$).*\/mean$/s.test(name));
  const sources = all.filter((name) => name.endsWith("/score/mean"));
  const parts = sources.length > 1 ? sources : all;
  return [
    headline("Reward", REWARD, "dumps/training/score"),
    validations.length
      ? related("Validation", "val-core/…", validations, validationLabel)
      : headline("Validation", "dumps/validation/score"),
    headline("Response length", "response_length/mean", "dumps/training/length", "dumps/validation/length"),
    related("Parts of the reward", "reward/…/mean", parts, (name) => name.slice(7, -5)),
    headline("Entropy", "actor/entropy"),
    headline("Groups with equal scores", "training/flat_group_ratio"),
  ];
}

function tile(title, value, ...notes) {
  return h("div.card.tile", h("div.subtitle", title), h("div.value", value), h("div.subtitle", notes));
}

function changeTile(title, curve, isJudged) {
  if (!curve?.count) return null;
  const place = curve.values.findIndex(isNumber);
  const change = finalOf(curve) - curve.values[place];
  const verdict = isJudged && change ? (change > 0 ? ".good" : ".bad") : "";
  const note = curve.count > 1 && [", ", h(`b${verdict}`, signed(change)), ` since step ${curve.steps[place]}`];
  return tile(title, format(finalOf(curve)), `at step ${finalStepOf(curve)}`, note);
}

function tiles(run) {
  const [time, total] = [run.curves.get("timing_s/step"), Number(run.settings.get("trainer.total_training_steps"))];
  const validations = validationsIn(metricsOf([run]));
  return h(
    "div.tiles",
    changeTile("Reward", run.curves.get(REWARD), true),
    validations.slice(0, 2).map((name) => changeTile(validations.length > 1 ? validationLabel(name) : `Validation ${name.split("/").at(-2)}`, run.curves.get(name), true)),
    changeTile("Response length", run.curves.get("response_length/mean"), false),
    run.lastStep !== null && tile("Step", format(run.lastStep), total > 0 && `of ${format(total)}`),
    time?.count > 0 && tile("Time a step", duration(time.sum / time.count), `${duration(time.sum)} in ${count(time.count, "step")}`),
  );
}

function warningsCard(run) {
  const row = ({ step, text }) => h("div.warning", h("b", step === null ? "Run" : `Step ${step}`), h("span", text));
  return run.warnings.length > 0 && h("div.notice.warnings", growing("warnings", run.warnings, row, 4));
}

function timeCard(run) {
  const known = [...PHASES.keys()];
  const names = [...run.curves.keys()].filter((name) => name.startsWith("timing_s/") && name !== "timing_s/step");
  const keys = distinct([...known, ...names.map((name) => name.slice("timing_s/".length))]);
  const phases = keys
    .map((key, index) => ({ key, label: PHASES.get(key) ?? key, color: color(index), curve: run.curves.get(`timing_s/${key}`) }))
    .filter((phase) => phase.curve?.sum > 0)
    .sort((one, other) => other.curve.sum - one.curve.sum);
  if (!phases.length) return null;
  const steps = phases.flatMap((phase) => phase.curve.steps);
  const [first, last] = [lowest(steps), highest(steps)];
  const width = Math.ceil((last - first + 1) / MOST_BARS);
  const bars = ({ label, color, curve }) => {
    const starts = Array.from({ length: Math.floor((last - first) / width) + 1 }, (_, bar) => first + bar * width);
    const seconds = starts.map(() => 0);
    // A thinned curve has fewer points than the time that it stands for.
    const scale = curve.sum / sum(curve.values);
    curve.steps.forEach((step, place) => (seconds[Math.floor((step - first) / width)] += curve.values[place] * scale));
    const y = seconds.map((total, bar) => total / Math.min(width, last + 1 - starts[bar]));
    return { type: "bar", name: plain(label), marker: { color, line: { width: 0 } }, x: starts, y };
  };
  const total = sum(phases.map((phase) => phase.curve.sum));
  const row = ({ label, color, curve }) =>
    h("div.phase", swatch(color), h("span", label), h("b", `${((100 * curve.sum) / total).toFixed(1)}%`), h("i", duration(curve.sum)));
  const figure = () => ({ traces: phases.map(bars), barmode: "stack", bargap: 0.15, xaxis: stepAxis(steps) });
  // Step 0 is only a validation.
  const chart = plot("time", figure, ({ x }) => showStep(run, x, x === 0 && width === 1 ? "timing_s/testing" : "timing_s/step"));
  const isThinned = phases.some(({ curve }) => curve.values.length < curve.count + curve.notFinite);
  const subtitle = `Seconds a step${width > 1 ? `, averaged over ${width} steps` : ""}${isThinned ? ", estimated from the thinned curves" : ""}`;
  const inSteps = sum(phases.filter(({ key }) => !AFTER_THE_STEP.includes(key)).map((phase) => phase.curve.sum));
  const overlaps = inSteps > 1.05 * run.curves.get("timing_s/step")?.sum;
  const note = overlaps && ". Phases overlap, so they add up to more than a step.";
  return card("Time by phase", [subtitle, note], chart, h("div.phases", phases.map(row)));
}

/** Say how length and score correlate, in which steps, and from how many groups. */
function correlationSentence(kind, { spans, isEnough, stepsMeasured, stepsRead }) {
  const stepsOf = ({ first, last }) => (first === last ? `step ${first}` : `steps ${first} to ${last}`);
  const measure = (span) => [h("b", span.correlation.toFixed(2)), ` in ${stepsOf(span)} (${count(span.groups, "group")})`];
  if (!spans.length) return `No ${kind} group is known to vary in both length and score.`;
  if (!isEnough) return `Length and score both vary in only ${count(spans[0].groups, `${kind} group`)}, in ${stepsOf(spans[0])}: too few for a correlation.`;
  return [
    `Within ${kind} groups, length and score correlate by `,
    spans.map((span, place) => [place > 0 && " and by ", measure(span)]),
    ".",
    stepsMeasured < stepsRead && ` Both vary within a group in only ${format(stepsMeasured)} of the ${count(stepsRead, "step")} read.`,
  ];
}

function lengthCard(run) {
  const [kind] = run.dumps.keys();
  if (!kind) return null;
  const figure = () => {
    // Groups that are in the page only for their scores would bias the picture.
    const groups = groupsOf(run, kind).filter((group) => !group.keptForScore);
    const all = groups.flatMap((group) => group.responses.map((response) => ({ group, response })));
    const scored = all.filter(({ response }) => response.score !== null);
    // A fractional stride, since a whole one could pick the same place in every group.
    const stride = scored.length > MOST_DOTS ? (scored.length / MOST_DOTS) * 1.0137 : 1;
    const dots = Array.from({ length: Math.floor(scored.length / stride) }, (_, dot) => scored[Math.floor(dot * stride)]);
    const unit = dots.every(({ response }) => response.tokens) ? "tokens" : "characters";
    const colorscale = [[0, "#f5b04c"], [0.5, "#d9568b"], [1, "#3c4fd8"]];
    const steps = dots.map(({ group }) => group.step);
    const colorbar = { thickness: 8, outlinewidth: 0, title: { text: "step" }, nticks: 5, ...stepAxis(steps) };
    const isOneStep = lowest(steps) === highest(steps);
    const trace = {
      mode: "markers",
      x: dots.map(({ response }) => (unit === "tokens" ? response.tokens : response.text.length)),
      y: dots.map(({ response }) => response.score),
      customdata: steps,
      groupIds: dots.map(({ group }) => group.id),
      marker: { size: 6, opacity: 0.6, ...(isOneStep ? { color: color(0) } : { color: steps, colorscale, colorbar }) },
      hovertemplate: `step %{customdata}<br>score %{y}<br>%{x} ${unit}<extra></extra>`,
    };
    return { traces: [trace], hovermode: "closest", xaxis: axisTitle(unit), yaxis: axisTitle("score") };
  };
  const onpoint = (point) => showGroup(run, groupsOf(run, kind).find((group) => group.id === point.data.groupIds[point.pointIndex]));
  const subtitle = `Up to ${count(MOST_DOTS, `${kind} response`)}, spread over the steps. Click one to read its group.`;
  const sentence = h("div.subtitle.correlation", correlationSentence(kind, run.correlations[kind]));
  return card("Reward against length", subtitle, plot("length", figure, onpoint), sentence);
}

function overviewView() {
  const [run, single, metricNames] = [currentRun(), runs.length === 1, metricsOf(shownRuns())];
  const curves = h("div.grid", headlineCards(metricNames));
  const health = h("div.grid", HEALTH.map((metric) => headline(...metric)));
  const details = [timeCard(run), lengthCard(run)].filter(Boolean);
  const hint = shownRuns().some(({ dumps }) => dumps.size) && h("span.hint", "Click a point to read that step's responses");
  return [
    single ? [tiles(run), warningsCard(run)] : runsTable(),
    curves.hasChildNodes() && section("learning", ["Learning", hint, smoothingControl()], curves),
    !single && run.warnings.length > 0 && section("warnings", `Warnings of ${run.name}`, warningsCard(run)),
    details.length > 0 && section("details", single ? "Time and length" : `Time and length of ${run.name}`, h("div.grid.wide", details)),
    health.hasChildNodes() && section("health", "Health", health),
    !metricNames.length && empty("There are no metrics to show yet."),
  ];
}
