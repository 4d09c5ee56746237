// Charts. Each is drawn when it first comes into view.

const REWARD = "critic/score/mean";
// Shorter curves are too short to smooth, and show their points.
const FEW_POINTS = 30;
const DEFAULT_SMOOTHING = runs.some((run) => run.lastStep > 300) ? 0.9 : 0.6;
const MOST_SMOOTHING = 0.99;
const DOUBLE_CLICK_MS = 300;
const AXES = ["xaxis", "yaxis"];

/** plotly reads labels as HTML. */
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// plotly comes last in the page, so that all else can be read while it starts.
const plotlyLoaded = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

const undrawn = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    undrawn.unobserve(target);
    // One a task, so that the page answers meanwhile.
    plotlyLoaded.then(() => setTimeout(() => target.isConnected && target.ariaBusy && drawPlot(target)));
  }
});

/** After a redraw every chart is out of date. Those out of view can wait. */
function drawPlotsInView() {
  undrawn.disconnect();
  for (const element of document.querySelectorAll(".plot")) {
    element.ariaBusy = "true";
    undrawn.observe(element);
  }
}

function discardPlot(element) {
  if (element.data) Plotly.purge(element);
}

/** A chart's zoom as a range for each axis, or null for its whole. The address has `x0,x1,y0,y1`. */
function zoomOf(key) {
  const text = asked(`zoom.${key}`) ?? ",,,";
  const ends = text.split(",").map((end) => (end ? Number(end) : null));
  const ranges = [ends.slice(0, 2), ends.slice(2)].map((range) => (range.every((end) => end === null) ? null : range));
  const isRange = (range) => range === null || (range.every(isNumber) && range[0] < range[1]);
  if (ends.length === 4 && ranges.every(isRange)) return ranges;
  fallBack(`The address's zoom ${quoted(text)} is ignored: it is not a range for each axis.`, { [`zoom.${key}`]: null });
  return [null, null];
}

/** `key` names it in the address. `figure` returns the traces and what is particular in the layout. */
function plot(key, figure, onpoint) {
  return h("div.plot", { key, chart: { figure, onpoint, zoom: zoomOf(key) } });
}

function drawPlot(element) {
  const { traces, xaxis, yaxis, ...particular } = element.chart.figure();
  const [xZoom, yZoom] = element.chart.zoom.map((range) => range && { range: [...range] });
  const axis = { gridcolor: themed("grid"), zeroline: false, automargin: true, exponentformat: "e" };
  const layout = {
    margin: { l: 44, r: 12, t: 8, b: 28 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: themed("muted") },
    paper_bgcolor: themed("card"),
    plot_bgcolor: themed("card"),
    showlegend: false,
    // Where plotly sees no change, it forgets the axes' ranges.
    datarevision: performance.now(),
    hovermode: "x unified",
    hoverlabel: { bgcolor: themed("card"), bordercolor: themed("line"), font: { color: themed("text") }, namelength: -1 },
    xaxis: { ...axis, showgrid: false, linecolor: themed("line"), spikethickness: 1, nticks: 7, ...xaxis, ...xZoom },
    yaxis: { ...axis, hoverformat: ".4~g", nticks: 6, ticklabelstandoff: 4, ...yaxis, ...yZoom },
    ...particular,
  };
  // A fixed tick a step, over a range from the address, could be millions of ticks.
  if (xZoom && xZoom.range[1] - xZoom.range[0] > 10) delete layout.xaxis.dtick;
  const unzooming = { doubleClick: "autosize", doubleClickDelay: DOUBLE_CLICK_MS, modeBarButtons: [["toImage", "autoScale2d"]] };
  const isNew = !element.data;
  Plotly.react(element, traces, layout, { responsive: true, displaylogo: false, showTips: false, ...unzooming });
  if (isNew) listenTo(element);
  element.ariaBusy = null;
}

function listenTo(element) {
  let click;
  element.on("plotly_click", ({ points, event }) => {
    // The hover holds a point of each line. The click means the nearest.
    const height = event.clientY - element.querySelector(".nsewdrag").getBoundingClientRect().top;
    const distance = (point) => Math.abs(point.yaxis.d2p(point.y) - height);
    const point = points.reduce((best, other) => (distance(other) < distance(best) ? other : best));
    // In a zoomed chart, it may be a half of the double click that zooms out.
    if (event.detail > 1) return;
    click = setTimeout(() => element.isConnected && element.chart.onpoint(point), element.chart.zoom.some(Boolean) ? DOUBLE_CLICK_MS : 0);
  });
  element.addEventListener("mousedown", () => clearTimeout(click), true);
  element.on("plotly_relayout", (change) => {
    const isChanged = (axis) => Object.keys(change).some((name) => name.startsWith(`${axis}.`));
    if (!AXES.some(isChanged)) return;
    const rangeOf = (axis) => (element.layout[axis].autorange ? null : element.layout[axis].range.map((end) => Number(end.toPrecision(8))));
    const ranges = AXES.map((axis, index) => (isChanged(axis) ? rangeOf(axis) : element.chart.zoom[index]));
    go({ [`zoom.${element.key}`]: ranges.some(Boolean) ? ranges.flatMap((range) => range ?? ["", ""]).join() : null });
  });
}

/** Steps are whole, also on a short axis. */
const stepAxis = (steps) => (highest(steps) - lowest(steps) < 6 ? { dtick: 1 } : {});
const axisTitle = (text) => ({ title: { text, standoff: 6, font: { size: 11 } } });

/** An exponential mean, corrected for its start. It decays by steps, so that a sparse curve does not lag. */
function smoothed({ steps, values }, smoothing) {
  let total = 0;
  let weight = 0;
  let previous = steps[0];
  return values.map((value, place) => {
    if (value === null) return null;
    const kept = smoothing ** (steps[place] - previous);
    previous = steps[place];
    total = total * kept + value;
    weight = weight * kept + 1;
    return total / weight;
  });
}

function lineTraces({ label, color, curve }, index, smoothing) {
  const trace = { x: curve.steps, y: curve.values, name: plain(label), lineIndex: index, line: { color, width: 2 } };
  if (curve.count <= FEW_POINTS) return [{ ...trace, mode: "lines+markers", marker: { size: 5 } }];
  if (!smoothing) return [{ ...trace, mode: "lines" }];
  // The hover shows the logged value, not the smoothed one.
  return [
    { ...trace, mode: "lines", opacity: 0.2, line: { color, width: 1 }, hoverinfo: "skip" },
    { ...trace, mode: "lines", y: smoothed(curve, smoothing), customdata: curve.values, hovertemplate: "%{customdata:.4~g}" },
  ];
}

const legend = (lines) => h("div.legend", lines.map((line) => h("span", swatch(line.color), line.label)));

/** A chart of some metrics for the runs that are shown. `metrics` are pairs of a name and a short label. */
function curveCard(title, subtitle, metrics) {
  const lines = shownRuns()
    .flatMap((run) =>
      metrics.map(([name, label], index) => ({
        run,
        name,
        curve: run.curves.get(name),
        ...(runs.length > 1 ? { label: run.name, color: run.color } : { label, color: color(index) }),
      })),
    )
    .filter((line) => line.curve);
  if (!lines.length) return null;
  const smoothing = smoothingOf();
  const figure = () => {
    const steps = lines.flatMap((line) => line.curve.steps);
    return {
      traces: lines.flatMap((line, index) => lineTraces(line, index, smoothing)),
      xaxis: { ...stepAxis(steps), ...(highest(steps) === lowest(steps) && { tickvals: steps }) },
      // A share that stays at 0 would otherwise get an axis from -1.
      yaxis: lines.every((line) => line.curve.values.every((value) => !value)) ? { range: [-0.05, 1] } : {},
      hovermode: lines.length > 10 ? "closest" : "x unified",
    };
  };
  const onpoint = (point) => showStep(lines[point.data.lineIndex].run, point.x, lines[point.data.lineIndex].name);
  const [{ run, curve }] = lines;
  const final = runs.length === 1 && lines.length === 1 && h("span.final", format(finalOf(curve)), earlierStepNote(run, curve));
  const flaw = (line) => `${count(line.curve.notFinite, "step")}${runs.length > 1 || lines.length > 1 ? ` of ${line.label}` : ""}`;
  const flaws = lines.filter((line) => line.curve.notFinite).map(flaw);
  return card(
    [h("span", title), final],
    subtitle,
    plot(metrics.length > 1 ? title : metrics[0][0], figure, onpoint),
    runs.length === 1 && lines.length > 1 && legend(lines),
    flaws.length > 0 && h("div.flaw", `Not finite at ${flaws.join(", ")}`),
  );
}

const metricsOf = (someRuns) => distinct(someRuns.flatMap((run) => [...run.curves.keys()])).sort();
const smoothingOf = () => numberOf("smoothing", 0, MOST_SMOOTHING) ?? DEFAULT_SMOOTHING;

function smoothingControl() {
  const onchange = (event) => go({ smoothing: event.target.value }, "smoothing");
  const slider = h("input", { type: "range", min: 0, max: MOST_SMOOTHING, step: 0.01, value: smoothingOf(), onchange });
  const isUseful = shownRuns().some((run) => [...run.curves.values()].some((curve) => curve.count > FEW_POINTS));
  return isUseful && h("label.control", "Smoothing", slider);
}
