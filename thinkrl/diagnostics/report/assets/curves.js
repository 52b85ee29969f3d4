// Which metrics get a chart, and the controls that all charts share.

const MAIN_CHARTS = new Map([
  ["reward/mean", "Reward"],
  ["teacher_kl", "KL to the teacher"],
  ["rollout/length", "Tokens per completion"],
  ["rollout/truncated", "Share cut off"],
  ["rollout/entropy", "Entropy"],
  ["reward/flat_groups", "Share of flat groups"],
  ["kl", "KL from the reference"],
  ["loss", "Loss"],
  ["accuracy", "Accuracy"],
  ["margin", "Margin"],
  ["value_loss", "Critic's loss"],
  ["grad_norm", "Gradient norm"],
  ["learning_rate", "Learning rate"],
  ["time/step", "Seconds per step"],
]);
const MOST_MAIN_CHARTS = 9;

// A held-out metric shares the chart of the training metric that measures the same thing.
function chartName(metric, allMetrics) {
  if (!metric.startsWith("eval/")) return metric;
  const name = metric.slice("eval/".length);
  const twins = [name === "reward" && "reward/mean", name, `rollout/${name}`, `reward/${name}`];
  return twins.find((twin) => allMetrics.has(twin) || MAIN_CHARTS.has(twin)) ?? metric;
}

function linesByChart() {
  const allMetrics = new Set(runs.flatMap((run) => [...run.curves.keys()]));
  const charts = new Map();
  for (const run of runs) {
    for (const curve of run.curves.values()) {
      const name = chartName(curve.name, allMetrics);
      if (!charts.has(name)) charts.set(name, []);
      charts.get(name).push({ run, curve, isHeldOut: curve.name.startsWith("eval/") });
    }
  }
  for (const lines of charts.values()) lines.sort((a, b) => a.isHeldOut - b.isHeldOut);
  return charts;
}

function isConstant(lines) {
  const [first] = lines[0].curve.values;
  return lines.every(({ curve }) => !curve.missing && [...curve.values, ...(curve.highs ?? [])].every((value) => value === first));
}

function isLossZero({ curves }) {
  const values = (name) => curves.get(name)?.values ?? [];
  const hasGradient = values("grad_norm").some((norm) => norm > 1e-4);
  return curves.has("reward/mean") && hasGradient && values("loss").every((loss) => Math.abs(loss) < 1e-5);
}

function legend(redraw) {
  const hasHeldOut = runs.some((run) => run.gain);
  const key = (look, label) => make("span", `run ${look}`, make("i", "swatch"), label);
  const marker = runs.some((run) => run.findings.length) && key("finding", "Diagnosis");
  if (!isComparison) return [key("colour-0", "Training"), hasHeldOut && key("colour-1 held-out", "Held-out"), marker];
  const toggles = runs.map((run) => {
    const toggle = button("toggle", runName(run), () => {
      toggle.ariaPressed = run.isShown = !run.isShown;
      redraw();
    });
    return Object.assign(toggle, { ariaPressed: true, title: "Show or hide" });
  });
  return [toggles, hasHeldOut && key("held-out", "Held-out"), marker];
}

function showCurves() {
  const lines = linesByChart(), options = {};
  const main = [...MAIN_CHARTS.keys()].filter((name) => lines.has(name)).slice(0, MOST_MAIN_CHARTS);
  const rest = [...lines.keys()].filter((name) => !main.includes(name)).sort();
  const constants = rest.filter((name) => isConstant(lines.get(name)));
  const chart = (name) => new Chart(MAIN_CHARTS.get(name) ?? name, lines.get(name), options);
  const mainCharts = main.map(chart), otherCharts = rest.filter((name) => !constants.includes(name)).map(chart);
  if (main.includes("loss") && isLossZero(runs[0]) && !isComparison) {
    const note = "A loss near 0 is normal on-policy: the advantages cancel, but their gradient does not.";
    mainCharts[main.indexOf("loss")].element.append(make("p", "note", note));
  }
  const redraw = () => {
    Object.assign(options, { smoothing: Number(byId("smoothing").value), isLog: byId("log-scale").checked });
    fill(byId("smoothing-value"), options.smoothing.toFixed(2));
    [...mainCharts, ...otherCharts].forEach((each) => each.draw());
  };
  const longest = Math.max(...runs.map((run) => run.last_step));
  byId("smoothing").value = longest < 30 ? 0 : longest < 200 ? 0.6 : 0.9;
  byId("smoothing").oninput = byId("log-scale").onchange = redraw;
  redraw();

  fill(byId("legend"), legend(redraw));
  fill(byId("main-charts"), main.length ? mainCharts.map((each) => each.element) : make("p", "note", "No step is logged yet."));
  fill(byId("other-charts"), otherCharts.map((each) => each.element));
  fill(byId("more-title"), count(rest.length, "more metric"));
  byId("more").hidden = !rest.length;
  const unchanged = constants.flatMap((name) => [...new Map(lines.get(name).map(({ curve }) => [curve.name, curve])).values()]);
  fill(byId("constants"), unchanged.map((curve) => fact(curve.name, `always ${figure(curve.values[0], 5)}`)));
  byId("metric-search").oninput = ({ target }) => {
    for (const element of document.querySelectorAll("#other-charts > *, #constants > *")) {
      element.hidden = !contains(element.firstChild.textContent, target.value);
    }
  };
  const stride = Math.max(...runs.map((run) => run.stride));
  byId("thinned").hidden = stride === 1;
  fill(byId("thinned"), `The curves are thinned: a point is the mean of up to ${count(stride, "step")}, ` +
    "and the band spans their lowest and highest value. metrics.jsonl has every step.");
}
