// The headline, the diagnoses, the time spent and the config.

const HEADLINES = {
  "eval/reward": "Held-out reward",
  "eval/teacher_kl": "Held-out KL to the teacher",
  "eval/accuracy": "Held-out accuracy",
  "eval/loss": "Held-out loss",
};
const FEW_ROWS = 20;

const totalSeconds = (run) => sum(run.seconds.map(([, seconds]) => seconds));

function progress(run) {
  const planned = Number(run.settings.get("train.steps"));
  if (!planned) return count(run.last_step, "step");
  if (run.last_step >= planned) return `Finished, ${count(run.last_step, "step")}`;
  if (run.has_model) return `Finished early, at ${stepName(run.last_step)} of ${planned.toLocaleString("en-US")}`;
  return `Unfinished, at ${stepName(run.last_step)} of ${planned.toLocaleString("en-US")}`;
}

function verdict(change) {
  if (!change.interval) return "";
  const [low, high] = change.interval;
  const [rise, fall] = change.is_lower_better ? ["bad", "good"] : ["good", "bad"];
  return low > 0 ? rise : high < 0 ? fall : "";
}

function intervalText(change) {
  return change.interval.map((end) => signed(end)).join(" to ");
}

// The change and its interval against zero, on a scale that holds all of `changes`.
function intervalPlot(change, changes, look) {
  const ends = [0, ...changes.flatMap((each) => [each.mean, ...(each.interval ?? [])])];
  const low = Math.min(...ends), width = Math.max(...ends) - low;
  const at = (value) => `${width ? 4 + (92 * (value - low)) / width : 50}%`;
  const [from, to] = change.interval ?? [change.mean, change.mean];
  return shape("svg", { class: `interval ${look}`, "aria-hidden": true },
    shape("line", { class: "track", x1: 0, x2: "100%", y1: 11, y2: 11 }),
    shape("line", { class: "zero", x1: at(0), x2: at(0), y1: 2, y2: 20 }),
    shape("text", { x: at(0), y: 32 }, "0"),
    shape("line", { class: "range", x1: at(from), x2: at(to), y1: 11, y2: 11 }),
    shape("circle", { cx: at(change.mean), cy: 11, r: 5 }),
  );
}

function explainGain({ gain }) {
  if (!gain) return "No held-out result is logged. A run measures one when data.eval is set.";
  const { change } = gain;
  if (!change) {
    return gain.steps[0] === gain.steps[1]
      ? `Only ${stepName(gain.steps[0])} has been evaluated, so there is no change to show yet.`
      : "An evaluation has no finite value, so there is no change to show.";
  }
  if (!change.interval) {
    const direction = gain.metric === "eval/loss" ? "Lower is better. " : "";
    return `${direction}There is no interval, as the log has no scores row by row to take it from.`;
  }
  const reading = verdict(change) ? "The interval excludes 0." : "The interval includes 0, so the change may be chance.";
  return [
    change.is_lower_better ? "Lower is better." : "",
    change.rows < FEW_ROWS ? "So few rows give only a rough interval." : reading,
    change.is_paired
      ? `Paired over ${count(change.rows, "row")}, each evaluated before and after.`
      : "Not paired, as the two evaluations have different rows.",
    change.rows_left_out ? `Left out for lack of a score at one end: ${count(change.rows_left_out, "row")}.` : "",
  ].join(" ").trim();
}

function fact(label, ...value) {
  return make("div", "", make("dt", "", label), make("dd", "", value));
}

function headline(run) {
  const { gain } = run, change = gain?.change;
  const main = make("div", "gain",
    make("h2", "", HEADLINES[gain?.metric] ?? "Held-out result", change && `, ${stepName(gain.steps[0])} to ${figure(gain.steps[1])}`),
    make("p", "figures",
      gain && make("strong", change ? verdict(change) : "", change ? signed(change.mean) : score(gain.after)),
      change?.interval && make("span", "", `95% interval ${intervalText(change)}`),
    ),
    change?.interval && intervalPlot(change, [change], verdict(change)),
    make("p", "note", explainGain(run)),
  );
  const facts = make("dl", "facts",
    change && fact("Before and after", `${score(gain.before)} \u2192 ${score(gain.after)}`),
    change?.is_paired && fact("Rows better, worse", `${figure(change.better)} \u2191\u2002${figure(change.worse)} \u2193`),
    change && gain.truncated[1] != null && fact("Completions cut off", gain.truncated.map(percent).join(" \u2192 ")),
    change && gain.out_of_turns.some(Boolean) && fact("Out of turns", gain.out_of_turns.map(percent).join(" \u2192 ")),
    change && gain.unscored.some(Boolean) && fact("Without a score", gain.unscored.map(percent).join(" \u2192 ")),
    change && gain.rewards.map(([label, ...means]) => fact(`Reward '${label}'`, means.map(score).join(" \u2192 "))),
    gain?.length_accuracy != null && fact("Choosing the longer completion", score(gain.length_accuracy)),
    run.seconds.length > 0 && fact("Time", duration(totalSeconds(run))),
  );
  return make("div", "card hero", main, facts);
}

function comparison() {
  const hasBaseline = runs.some((run) => run.against_first);
  const estimate = (change, ...more) => change && [
    make("b", verdict(change), signed(change.mean)),
    change.interval && make("small", "", intervalText(change), more),
  ];
  const rows = runs.map((run) => {
    const { gain } = run, change = gain?.change;
    const alike = runs.filter((other) => other.gain?.change && other.gain.metric === gain?.metric);
    const unpaired = change?.interval && !change.is_paired && ", not paired";
    return make("div", "row",
      make("div", "name", runName(run), make("small", "", [run.settings.get("algorithm.name"), progress(run)].filter(Boolean).join(" \u00b7 "))),
      make("div", "",
        make("small", "", HEADLINES[gain?.metric] ?? "No held-out result"),
        gain && [change && `${score(gain.before)} \u2192 `, score(gain.after)]),
      make("div", "change", estimate(change, unpaired)),
      make("div", "", change?.interval && intervalPlot(change, alike.map((other) => other.gain.change), run.look)),
      hasBaseline && make("div", "against", run === runs[0] ? make("small", "", "baseline") : estimate(run.against_first) || make("small", "", "not comparable")),
    );
  });
  const heads = ["Run", "Before and after", "Change, 95% interval", "", hasBaseline && "End, against the first run"];
  return make("div", `card table ${hasBaseline ? "with-baseline" : ""}`,
    make("div", "row heads", heads.map((head) => head !== false && make("div", "", head))),
    rows,
    make("p", "note", runs.some((run) => run.gain?.change?.interval)
      ? "The intervals are paired row by row. They cover chance in the choice of held-out rows, and not in the seed."
      : "There are no intervals, as the logs have no scores row by row to take them from."),
  );
}

function findingItem(run, finding) {
  const place = run.samples.steps.some((each) => each.step === finding.step)
    ? button("link", "Read its samples", () => openSamples(run, finding.step))
    : null;
  return make("li", "warning",
    make("p", "", make("b", "", `${capital(finding.name.replaceAll("_", " ")).replace(/^Kl/, "KL")}, at ${stepName(finding.step)}`), isComparison && runName(run), place),
    make("p", "prose", finding.message),
  );
}

function showSummary() {
  const [run] = runs;
  const title = isComparison ? `${runs.length} runs side by side` : run.name;
  document.title = visible(`${title} \u00b7 ThinkRL report`);
  fill(byId("title"), make("bdi", "", title));
  const shared = ["algorithm.name", "model.name", "teacher.name", "data.train.path"]
    .filter((key) => run.settings.has(key) && !differs(key))
    .map((key) => make("bdi", "tag", run.settings.get(key)));
  const state = !isComparison && progress(run);
  fill(byId("about"), state && make("span", `tag ${state.startsWith("Unfinished") ? "warn" : ""}`, state), shared);
  fill(byId("headline"), isComparison ? comparison() : headline(run));
  const findings = runs.flatMap((each) => each.findings.map((finding) => findingItem(each, finding)));
  const hasTrained = runs.some((each) => each.last_step);
  fill(byId("findings"),
    findings.length ? findings : hasTrained && make("li", "healthy", make("b", "", "No diagnosis. "), "The metrics show none of the known symptoms."),
    runs.map((each) => each.notes.map((note) => make("li", "", isComparison && [runName(each), " "], note))),
  );
  fill(byId("written"), `Written ${new Date(report.written).toLocaleString()}. To bring it up to date, run thinkrl report again.`);
}

function showTime() {
  const timed = runs.filter((run) => run.seconds.length);
  const longest = Math.max(...timed.map(totalSeconds));
  const rows = timed.map((run) => {
    const total = totalSeconds(run);
    const parts = run.seconds.map(([phase, seconds]) => {
      const part = make("i", `phase-${phase.toLowerCase()}`);
      part.style.width = `${(100 * seconds) / longest}%`;
      part.title = `${phase}: ${duration(seconds)}`;
      return part;
    });
    const training = total - (new Map(run.seconds).get("Evaluating") ?? 0);
    const pace = run.last_step ? `, ${duration(training / run.last_step)} a step without evaluation` : "";
    return make("div", "timing",
      make("p", "", isComparison && runName(run), make("span", "", make("b", "", duration(total)), pace)),
      make("div", "stack", parts),
      make("ul", "", run.seconds.map(([phase, seconds]) => make("li", `phase-${phase.toLowerCase()}`,
        make("i", "swatch"), phase, make("b", "", percent(seconds / total)), make("small", "", duration(seconds))))),
    );
  });
  fill(byId("phases"), rows, make("p", "note", rows.length ? "Loading and saving are not counted." : "No time is logged yet."));
}

function differs(key) {
  return runs.some((run) => run.settings.get(key) !== runs[0].settings.get(key));
}

// The keys of all the runs, section by section, with a section's name first.
function settingKeys() {
  const keys = [...new Set(runs.flatMap((run) => [...run.settings.keys()]))];
  const sectionOf = (key) => key.split(".")[0], sections = [...new Set(keys.map(sectionOf))];
  const place = (key) => 2 * sections.indexOf(sectionOf(key)) + (key !== `${sectionOf(key)}.name`);
  return keys.sort((a, b) => place(a) - place(b));
}

function showSettings() {
  const query = byId("setting-search").value;
  const onlyDifferences = isComparison && byId("differences").checked;
  const keys = settingKeys()
    .filter((key) => !onlyDifferences || differs(key))
    .filter((key) => contains([key, ...runs.map((run) => run.settings.get(key))].join(" "), query));
  byId("differences-label").hidden = !isComparison;
  if (!keys.length) return fill(byId("settings"), make("p", "note", "No setting to show."));
  const value = (tag, run, key) => {
    const text = run.settings.get(key) ?? "\u2014";
    return make(tag, ["null", "[]", "{}", "\u2014"].includes(text) ? "prose unset" : "prose", text);
  };
  if (isComparison) {
    const table = make("table", "",
      make("tr", "", make("th", "", "Setting"), runs.map((run) => make("th", "", runName(run)))),
      keys.map((key) => make("tr", differs(key) && !onlyDifferences ? "differs" : "",
        make("th", "", key.split(/(?<=[.])/).map((part) => [part, make("wbr", "")])), runs.map((run) => value("td", run, key)))),
    );
    return fill(byId("settings"), Object.assign(make("div", "card scrolling", table), { tabIndex: 0 }));
  }
  const sections = new Map();
  for (const key of keys) {
    const [, section, name] = key.match(/^([^.]*)\.(.*)$/s) ?? [key, "general", key];
    if (!sections.has(section)) sections.set(section, []);
    sections.get(section).push(make("div", "", make("dt", "", name), value("dd", runs[0], key)));
  }
  const cards = [...sections].map(([name, items]) => make("div", "card", make("h3", "", name), make("dl", "", items)));
  return fill(byId("settings"), make("div", "sections", cards));
}
