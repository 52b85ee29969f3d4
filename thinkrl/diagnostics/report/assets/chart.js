// One chart: its scales, its lines, and the read-out that follows the pointer or the arrow keys.

const MARGIN = { top: 8, right: 12, bottom: 22 };
const MOST_DOTS = 40;
const NEAR_PIXELS = 6;

// A moving average, corrected so that it starts at the first value and not at 0.
function smoothed(values, weight) {
  let total = 0, mass = 0;
  return values.map((value) => {
    if (value == null) return null;
    total = total * weight + value;
    mass = mass * weight + 1;
    return total / mass;
  });
}

function roundTicks(low, high, most, smallest = 0) {
  const rough = Math.max((high - low) / most, smallest), power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / gap - 1e-9), length = Math.floor(high / gap + 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * gap).toPrecision(12)));
}

// Returns the ticks, and `share`: how far up the chart a value lies, or NaN if it has no place.
function valueScale(values, wantsLog, mostTicks) {
  let low = Infinity, high = -Infinity, lowestAboveZero = Infinity;
  for (const value of values) {
    if (value == null) continue;
    low = Math.min(low, value);
    high = Math.max(high, value);
    if (value > 0) lowestAboveZero = Math.min(lowestAboveZero, value);
  }
  if (low > high) [low, high] = [0, 1];
  if (wantsLog && low >= 0 && high > lowestAboveZero) {
    const from = Math.floor(Math.log10(lowestAboveZero)), to = Math.max(Math.ceil(Math.log10(high)), from + 1);
    const ticks = roundTicks(from, to, mostTicks, 1).map((power) => 10 ** power);
    return { ticks, isLog: true, share: (value) => (value > 0 ? (Math.log10(value) - from) / (to - from) : NaN) };
  }
  const pad = high - low > Math.max(Math.abs(high) * 1e-6, 1e-300) ? (high - low) * 0.05 : Math.abs(high) / 2 || 1;
  const from = low >= 0 ? Math.max(low - pad, 0) : low - pad, to = high + pad;
  return { ticks: roundTicks(from, to, mostTicks), share: (value) => (value == null ? NaN : (value - from) / (to - from)) };
}

// Splits a curve at its gaps, into runs of indices.
function unbroken(heights) {
  const pieces = [[]];
  heights.forEach((height, index) => (Number.isFinite(height) ? pieces.at(-1).push(index) : pieces.push([])));
  return pieces.filter((piece) => piece.length);
}

function nearestIndex(steps, step) {
  return steps.reduce((best, each, index) => (Math.abs(each - step) < Math.abs(steps[best] - step) ? index : best), 0);
}

class Chart {
  static resizes = new ResizeObserver((entries) => entries.forEach(({ target }) => target.chart.draw()));

  // `lines` are a run's curve each, and say whether they are of held-out rows.
  constructor(title, lines, options) {
    Object.assign(this, { lines, options });
    this.plot = Object.assign(make("div", "plot"), { chart: this, tabIndex: 0, role: "group" });
    this.plot.ariaLabel = visible(`${title}. The arrow keys read its values.`);
    this.readOut = Object.assign(make("div", "read-out"), { hidden: true, role: "status" });
    const names = [...new Set(lines.map((line) => line.curve.name))].join(", ");
    const numMissing = sum(lines.map((line) => line.curve.missing));
    const widen = button("icon", "\u2194", () => (widen.ariaPressed = this.element.classList.toggle("wide")));
    Object.assign(widen, { title: "Widen", ariaLabel: "Widen", ariaPressed: false });
    this.scaleNote = make("small", "");
    this.element = make("figure", "card",
      make("figcaption", "", make("b", "prose", title), this.scaleNote, widen, names !== title && make("code", "", names)),
      this.plot,
      numMissing > 0 && make("p", "note warn", `No finite value at ${count(numMissing, "step")}.`),
    );
    this.plot.onpointermove = this.plot.onpointerdown = (event) =>
      this.read(this.stepAt(event.clientX - this.plot.getBoundingClientRect().left));
    // A finger leaves as it lifts, which is when its read-out can be seen.
    this.plot.onpointerleave = (event) => event.pointerType !== "touch" && this.read(null);
    this.plot.onblur = () => this.read(null);
    this.plot.onkeydown = (event) => this.moveByKey(event);
    Chart.resizes.observe(this.plot);
  }

  draw() {
    const width = this.plot.clientWidth, height = this.plot.clientHeight, bottom = height - MARGIN.bottom;
    if (!width) return;
    this.shown = this.lines.filter((line) => line.run.isShown).map((line) => {
      const weight = line.isHeldOut ? 0 : this.options.smoothing;
      return { ...line, ...line.curve, trend: weight ? smoothed(line.curve.values, weight) : null };
    });
    this.steps = [...new Set(this.shown.flatMap((line) => line.steps))].sort((a, b) => a - b);
    const values = this.shown.flatMap((line) => [line.values, line.lows ?? [], line.highs ?? []]).flat();
    const { ticks, share, isLog } = valueScale(values, this.options.isLog, height / 30);
    const digits = [3, 5, 8].find((n) => new Set(ticks.map((tick) => figure(tick, n))).size === ticks.length);
    const labels = ticks.map((tick) => figure(tick, digits));
    const left = 10 + 6.5 * Math.max(3, ...labels.map((label) => label.length)), right = width - MARGIN.right;
    const lastStep = Math.max(1, ...this.shown.map((line) => line.run.last_step));
    this.x = (step) => left + ((right - left) * step) / lastStep;
    this.y = (value) => bottom - (bottom - MARGIN.top) * share(value);
    this.stepAt = (x) => ((x - left) / (right - left)) * lastStep;
    const upright = (step, name) => shape("line", { class: name, x1: this.x(step), x2: this.x(step), y1: MARGIN.top, y2: bottom });
    this.upright = upright;
    this.marks = shape("g", {});
    const picture = shape("svg", { width, height, "aria-hidden": true },
      ticks.map((tick, index) => [
        shape("line", { class: "grid", x1: left, x2: right, y1: this.y(tick), y2: this.y(tick) }),
        shape("text", { class: "end", x: left - 6, y: this.y(tick) + 4 }, labels[index]),
      ]),
      roundTicks(0, lastStep, width / 60, 1).map((step) =>
        shape("text", { x: this.x(step), y: height - 5 }, lastStep >= 1e4 && step ? `${figure(step / 1000)}k` : step)),
      runs.filter((run) => run.isShown).map((run) => run.findings.map((finding) => upright(finding.step, "finding"))),
      this.shown.map((line) => this.drawLine(line)),
      this.marks,
    );
    fill(this.scaleNote, isLog && "log scale");
    this.readOut.hidden = true;
    fill(this.plot, picture, this.readOut);
  }

  drawLine({ run, isHeldOut, steps, values, trend, lows, highs }) {
    const points = (piece, of) => piece.map((i) => `${this.x(steps[i]).toFixed(1)},${this.y(of[i]).toFixed(1)}`).join("L");
    const dot = (i, of) => shape("circle", { cx: this.x(steps[i]), cy: this.y(of[i]), r: isHeldOut ? 3.5 : 2 });
    const stroke = (of, name) => unbroken(of.map(this.y)).map((piece) => [
      shape("path", { class: name, d: `M${points(piece, of)}` }),
      (piece.length === 1 || (isHeldOut && steps.length <= MOST_DOTS)) && name === "line" && piece.map((i) => dot(i, of)),
    ]);
    const band = lows && unbroken(lows.map(this.y)).map((piece) =>
      shape("path", { class: "band", d: `M${points(piece, highs)}L${points([...piece].reverse(), lows)}Z` }));
    return shape("g", { class: lineLook(run, isHeldOut) }, band, trend && !lows && stroke(values, "raw"), stroke(trend ?? values, "line"));
  }

  read(near) {
    this.step = near == null ? undefined : this.steps[nearestIndex(this.steps, near)];
    this.readOut.hidden = this.step == null;
    if (this.step == null) return fill(this.marks);
    const marks = [this.upright(this.step, "cursor")];
    const rows = this.shown.map((line) => {
      const index = nearestIndex(line.steps, this.step), value = line.values[index];
      const look = lineLook(line.run, line.isHeldOut), y = this.y((line.trend ?? line.values)[index]);
      const distance = Math.abs(line.steps[index] - this.step);
      if (distance >= line.run.stride && this.x(distance) - this.x(0) > NEAR_PIXELS) return null;
      if (Number.isFinite(y)) marks.push(shape("circle", { class: `mark ${look}`, cx: this.x(line.steps[index]), cy: y, r: 4 }));
      const label = [isComparison && line.run.name, line.isHeldOut ? "held-out" : !isComparison && "training"];
      const details = [
        distance > 0 && `at ${stepName(line.steps[index])}`,
        line.lows?.[index] !== line.highs?.[index] && `range ${figure(line.lows[index])} to ${figure(line.highs[index])}`,
        line.trend?.[index] != null && `smoothed ${figure(line.trend[index])}`,
      ];
      return make("p", look, make("i", "swatch"), make("bdi", "", label.filter(Boolean).join(", ")),
        make("b", "", figure(value, 4)), make("small", "", details.filter(Boolean).join(", ")));
    });
    fill(this.marks, marks);
    fill(this.readOut, make("b", "", capital(stepName(this.step))), rows);
    const x = this.x(this.step), room = this.plot.clientWidth - this.readOut.offsetWidth;
    const beside = x > this.plot.clientWidth / 2 ? x - this.readOut.offsetWidth - 12 : x + 12;
    this.readOut.style.left = `${Math.max(Math.min(beside, room), 0)}px`;
  }

  moveByKey(event) {
    const index = this.steps.indexOf(this.step), last = this.steps.length - 1;
    const target = { ArrowLeft: index < 0 ? last : index - 1, ArrowRight: index + 1, Home: 0, End: last }[event.key];
    if (event.key === "Escape") this.read(null);
    if (target == null) return;
    event.preventDefault();
    this.read(this.steps[Math.min(Math.max(target, 0), last)]);
  }
}

// With one run, colour is free to tell held-out rows from training.
function lineLook(run, isHeldOut) {
  return `${isHeldOut && !isComparison ? "colour-1" : run.look} ${isHeldOut ? "held-out" : ""}`;
}
