// Charts. Each is drawn when it first comes into view.

const REWARD = "critic/score/mean";
// Shorter curves are too short to smooth, and show their points.
const FEW_POINTS = 30;

/** plotly reads labels as HTML. */
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// plotly comes last in the page, so that all else can be read while it starts.
const plotlyLoaded = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));

const undrawn = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    undrawn.unobserve(target);
    // One a task, so that the page answers meanwhile.
    plotlyLoaded.then(() => setTimeout(() => target.isConnected && target.draw()));
  }
});

/** `figure` returns the traces and what is particular in the layout. `onpoint` gets a clicked point. */
function plot(figure, onpoint) {
  const element = h("div.plot");
  element.draw = () => {
    const { traces, xaxis, yaxis, ...particular } = figure();
    const axis = { gridcolor: themed("grid"), zeroline: false, automargin: true, exponentformat: "e" };
    const layout = {
      margin: { l: 44, r: 12, t: 8, b: 28 },
      font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: themed("muted") },
      paper_bgcolor: themed("card"),
      plot_bgcolor: themed("card"),
      showlegend: false,
      hovermode: "x unified",
      hoverlabel: { bgcolor: themed("card"), bordercolor: themed("line"), font: { color: themed("text") }, namelength: -1 },
      xaxis: { ...axis, showgrid: false, linecolor: themed("line"), spikethickness: 1, nticks: 7, ...xaxis },
      yaxis: { ...axis, hoverformat: ".4~g", nticks: 6, ticklabelstandoff: 4, ...yaxis },
      ...particular,
    };
    const modeBarButtons = [["toImage", "resetScale2d"]];
    const isNew = !element.data;
    Plotly.react(element, traces, layout, { responsive: true, displaylogo: false, modeBarButtons, showTips: false });
    if (isNew && onpoint) element.on("plotly_click", (event) => onpoint(event.points[0]));
  };
  undrawn.observe(element);
  return element;
}

/** Steps are whole, also on a short axis. */
const stepAxis = (steps) => (highest(steps) - lowest(steps) < 6 ? { dtick: 1 } : {});
const axisTitle = (text) => ({ title: { text, standoff: 6, font: { size: 11 } } });

/** An exponential mean, corrected for its start. It decays by steps, so that a sparse curve does not lag. */
function smoothed({ steps, values }) {
  let total = 0;
  let weight = 0;
  let previous = steps[0];
  return values.map((value, place) => {
    if (value === null) return null;
    const kept = state.smoothing ** (steps[place] - previous);
    previous = steps[place];
    total = total * kept + value;
    weight = weight * kept + 1;
    return total / weight;
  });
}

function lineTraces({ label, color, curve }) {
  const trace = { x: curve.steps, y: curve.values, name: plain(label), line: { color, width: 2 } };
  if (curve.count <= FEW_POINTS) return [{ ...trace, mode: "lines+markers", marker: { size: 5 } }];
  if (!state.smoothing) return [{ ...trace, mode: "lines" }];
  // The hover shows the logged value, not the smoothed one.
  return [
    { ...trace, mode: "lines", opacity: 0.2, line: { color, width: 1 }, hoverinfo: "skip" },
    { ...trace, mode: "lines", y: smoothed(curve), customdata: curve.values, hovertemplate: "%{customdata:.4~g}" },
  ];
}

const legend = (lines) => h("div.legend", lines.map((line) => h("span", swatch(line.color), line.label)));

/** A chart of some metrics for the runs that are shown. `metrics` are pairs of a name and a short label. */
function curveCard(title, subtitle, metrics) {
  const lines = runs
    .filter((run) => run.shown)
    .flatMap((run) =>
      metrics.map(([name, label], index) => ({
        curve: run.curves.get(name),
        ...(runs.length > 1 ? { label: run.name, color: run.color } : { label, color: color(index) }),
      })),
    )
    .filter((line) => line.curve);
  if (!lines.length) return null;
  const steps = lines.flatMap((line) => line.curve.steps);
  const chart = plot(() => ({
    traces: lines.flatMap(lineTraces),
    xaxis: { ...stepAxis(steps), ...(highest(steps) === lowest(steps) && { tickvals: steps }) },
    // A share that stays at 0 would otherwise get an axis from -1.
    yaxis: lines.every((line) => line.curve.values.every((value) => !value)) ? { range: [-0.05, 1] } : {},
    hovermode: lines.length > 10 ? "closest" : "x unified",
  }));
  chart.classList.add("curve");
  const lost = sum(lines.map((line) => line.curve.notFinite));
  return card(
    [h("span", title), runs.length === 1 && lines.length === 1 && h("span.final", format(finalOf(lines[0].curve)))],
    subtitle,
    chart,
    runs.length === 1 && lines.length > 1 && legend(lines),
    lost > 0 && h("div.flaw", `Not finite at ${count(lost, "step")}`),
  );
}

const metricNames = distinct(runs.flatMap((run) => [...run.curves.keys()])).sort();

function smoothingControl() {
  const onchange = (event) => {
    state.smoothing = Number(event.target.value);
    document.querySelectorAll(".curve.js-plotly-plot").forEach((chart) => chart.draw());
  };
  const slider = h("input", { type: "range", min: 0, max: 0.99, step: 0.01, value: state.smoothing, onchange });
  const isUseful = runs.some((run) => [...run.curves.values()].some((curve) => curve.count > FEW_POINTS));
  return isUseful && h("label.control", "Smoothing", slider);
}
