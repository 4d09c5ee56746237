// The first view: how the run went.

const VALIDATIONS = metricNames.filter((name) => name.startsWith("val-core/") && name.includes("/mean@"));
const validationLabel = (name) => name.slice("val-core/".length);

// For each title, the first of these metrics that a run has.
const HEALTH = [
  ["Responses at the length limit", "response_length/clip_ratio"],
  ["KL from the reference", "actor/kl_loss", "actor/reward_kl_penalty"],
  ["Gradient norm", "actor/grad_norm"],
  ["Value loss", "critic/vf_loss"],
  ["Sampler's gap from the actor", "training/rollout_logprobs_diff_mean"],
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
  const name = names.find((name) => metricNames.includes(name));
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

function headlineCards() {
  // A reward's `score` is the headline again.
  const all = metricNames.filter((name) => /^reward\/(?!score\/mean$).*\/mean$/s.test(name));
  const sources = all.filter((name) => name.endsWith("/score/mean"));
  const parts = sources.length > 1 ? sources : all;
  return [
    headline("Reward", REWARD, "dumps/training/score"),
    VALIDATIONS.length
      ? related("Validation", "val-core/…", VALIDATIONS, validationLabel)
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
  const note = [h(`b${verdict}`, signed(change)), ` since step ${curve.steps[place]}`];
  return tile(title, format(finalOf(curve)), curve.count > 1 ? note : `at step ${curve.steps[place]}`);
}

function tiles(run) {
  const [time, total] = [run.curves.get("timing_s/step"), Number(run.settings.get("trainer.total_training_steps"))];
  return h(
    "div.tiles",
    changeTile("Reward", run.curves.get(REWARD), true),
    VALIDATIONS.slice(0, 2).map((name) => changeTile(VALIDATIONS.length > 1 ? validationLabel(name) : `Validation ${name.split("/").at(-2)}`, run.curves.get(name), true)),
    changeTile("Response length", run.curves.get("response_length/mean"), false),
    run.lastStep !== null && tile("Step", format(run.lastStep), total > 0 && `of ${format(total)}`),
    time?.count > 0 && tile("Time a step", duration(time.sum / time.count), `${duration(time.sum)} in all`),
  );
}

function warningsCard(run) {
  const row = ({ step, text }) => h("div.warning", h("b", step === null ? "Run" : `Step ${step}`), h("span", text));
  return run.warnings.length > 0 && h("div.notice.warnings", growing(run.warnings, row, 4));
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
  const chart = plot(() => ({ traces: phases.map(bars), barmode: "stack", bargap: 0.15, xaxis: stepAxis(steps) }));
  const subtitle = `Seconds a step${width > 1 ? `, averaged over ${width} steps` : ""}`;
  const inSteps = sum(phases.filter(({ key }) => !AFTER_THE_STEP.includes(key)).map((phase) => phase.curve.sum));
  const overlaps = inSteps > 1.05 * run.curves.get("timing_s/step")?.sum;
  const note = overlaps && ". Phases overlap, so they add up to more than a step.";
  return card("Time by phase", [subtitle, note], chart, h("div.phases", phases.map(row)));
}

function lengthCard(run) {
  const [kind] = run.dumps.keys();
  if (!kind) return null;
  const subtitle = h("span", "Each dot is a response");
  const figure = () => {
    const all = groupsOf(run, kind).flatMap((group) => group.responses.map((response) => ({ group, response })));
    const scored = all.filter(({ response }) => response.score !== null);
    // A fractional stride, since a whole one could pick the same place in every group.
    const stride = scored.length > MOST_DOTS ? (scored.length / MOST_DOTS) * 1.0137 : 1;
    dots = Array.from({ length: Math.floor(scored.length / stride) }, (_, dot) => scored[Math.floor(dot * stride)]);
    const unit = dots.every(({ response }) => response.tokens) ? "tokens" : "characters";
    const share = dots.length < scored.length || run.dumps.get(kind) ? "A sample of " : "";
    fill(subtitle, `${share}${count(dots.length, `${kind} response`)}. Click one to read its group.`);
    const colorscale = [[0, "#f5b04c"], [0.5, "#d9568b"], [1, "#3c4fd8"]];
    const steps = dots.map(({ group }) => group.step);
    const colorbar = { thickness: 8, outlinewidth: 0, title: { text: "step" }, nticks: 5, ...stepAxis(steps) };
    const isOneStep = lowest(steps) === highest(steps);
    const trace = {
      mode: "markers",
      x: dots.map(({ response }) => (unit === "tokens" ? response.tokens : response.text.length)),
      y: dots.map(({ response }) => response.score),
      customdata: steps,
      marker: { size: 6, opacity: 0.6, ...(isOneStep ? { color: color(0) } : { color: steps, colorscale, colorbar }) },
      hovertemplate: `step %{customdata}<br>score %{y}<br>%{x} ${unit}<extra></extra>`,
    };
    return { traces: [trace], hovermode: "closest", xaxis: axisTitle(unit), yaxis: axisTitle("score") };
  };
  let dots = [];
  const chart = plot(figure, (point) => showGroup(dots[point.pointIndex].group));
  const values = run.curves.get(`dumps/${kind}/correlation`)?.values.filter(isNumber) ?? [];
  const tenth = Math.ceil(values.length / 10);
  const [early, late] = [values.slice(0, tenth), values.slice(-tenth)].map((part) => h("b", mean(part)?.toFixed(2)));
  const correlation = ["Within groups, length and score correlate by ", early, " at the start and ", late, " at the end."];
  return card("Reward against length", subtitle, chart, values.length > 1 && h("div.subtitle", correlation));
}

function overviewView() {
  const run = state.run;
  const [curves, health] = [h("div.grid"), h("div.grid")];
  const drawCurves = () => {
    fill(curves, headlineCards());
    fill(health, HEALTH.map((metric) => headline(...metric)));
  };
  const details = [timeCard(run), lengthCard(run)].filter(Boolean);
  const single = runs.length === 1;
  drawCurves();
  return [
    single ? [tiles(run), warningsCard(run)] : runsTable(drawCurves),
    curves.hasChildNodes() && section(["Learning", smoothingControl()], curves),
    !single && run.warnings.length > 0 && section(`Warnings of ${run.name}`, warningsCard(run)),
    details.length > 0 && section(single ? "Time and length" : `Time and length of ${run.name}`, h("div.grid.wide", details)),
    health.hasChildNodes() && section("Health", health),
    !metricNames.length && empty("There are no metrics to show yet."),
  ];
}
