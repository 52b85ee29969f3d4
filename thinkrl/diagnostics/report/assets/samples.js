// The completions of one step, by group. A line of a log may have any shape, so nothing here assumes one.

const GROUPS_AT_A_TIME = 6;
const FILTERS = {
  "All completions": () => true,
  "Cut off": (completion) => completion.status === "truncated" && !completion.out_of_turns,
  "Out of turns": (completion) => completion.out_of_turns === true,
  "Failed or unscored": (completion) => completion.status === "failed" || (completion.reward == null && isScored(completion)),
  "Better than at first": (completion, first) => difference(completion, first) > 0,
  "Worse than at first": (completion, first) => difference(completion, first) < 0,
};
let numGroupsShown = GROUPS_AT_A_TIME;

const isHeldOutShown = () => byId("sample-log").value === "eval_samples";
const chosenLog = () => runs[byId("sample-run").value][byId("sample-log").value];
const entries = (value) => (value && typeof value === "object" ? Object.entries(value) : []);

// As in the headline, scores that differ by rounding alone count as equal.
function difference(completion, other) {
  if (!Number.isFinite(completion.reward) || !Number.isFinite(other?.reward)) return 0;
  const change = completion.reward - other.reward;
  return Math.abs(change) > 1e-5 * Math.abs(completion.reward) ? change : 0;
}

function prose(value) {
  return value === "" ? make("p", "prose unset", "empty") : make("p", "prose", asText(value));
}

function partText(part) {
  return part?.type === "text" ? asText(part.text) : typeof part?.type === "string" ? `[${part.type}]` : asText(part);
}

function turn(message) {
  if (message?.role == null) return prose(message);
  const { role, content, tool_calls: calls, ...others } = message;
  const text = Array.isArray(content) ? content.map(partText).join("\n") : (content ?? "");
  const callText = (call) => (call?.function ? `${asText(call.function.name)}(${asText(call.function.arguments)})` : asText(call));
  return make("div", `turn ${role === "assistant" ? "own" : ""}`,
    make("span", "role", asText(role)),
    make("div", "",
      entries(others).map(([name, value]) => make("p", "prose note", `${name}: ${asText(value)}`)),
      (text !== "" || !calls) && prose(text),
      [calls ?? []].flat().map((call) => make("code", "prose call", callText(call))),
    ),
  );
}

function promptView(prompt) {
  if (!Array.isArray(prompt)) return prose(prompt);
  const earlier = prompt.slice(0, -1);
  return [
    earlier.length > 0 && make("details", "", make("summary", "note", count(earlier.length, "earlier message")), earlier.map(turn)),
    prompt.slice(-1).map(turn),
  ];
}

function listView(title, values) {
  const items = entries(values).map(([name, value]) => prose(`${name}: ${asText(value)}`));
  return items.length > 0 && make("details", "", make("summary", "note", title), items);
}

// A run without rewards logs an empty table of them.
function isScored(completion) {
  return completion.reward != null || !completion.rewards || entries(completion.rewards).length > 0;
}

// `lead` is how far the reward lies above what it is compared with.
function completionView(completion, lead, caption) {
  if (typeof completion === "string") return make("div", "completion", make("span", ""), prose(completion));
  const status = { truncated: ["warn", completion.out_of_turns ? "out of turns" : "cut off"], failed: ["bad", "failed"] };
  const rewards = entries(completion.rewards);
  const named = (className, [name, value]) => make("span", className, make("bdi", "", name), " ", make("bdi", "value", value));
  const tags = [
    caption && make("span", "tag", caption),
    Object.hasOwn(status, asText(completion.status)) && make("span", `tag ${status[completion.status][0]}`, status[completion.status][1]),
    (rewards.length > 1 || rewards.some(([, value]) => value !== completion.reward)) && rewards.map(([name, value]) => named("tag", [name, figure(value)])),
    entries(completion.outcomes).map(([name, value]) => named("tag", [name, asText(value)])),
  ];
  return make("div", "completion",
    isScored(completion) && make("span", `reward ${lead > 0 ? "good" : lead < 0 ? "bad" : ""}`, lead > 0 ? "\u25b2 " : lead < 0 ? "\u25bc " : "", figure(completion.reward)),
    make("div", "",
      make("div", "text", Array.isArray(completion.turns) ? completion.turns.map(turn) : prose(completion.completion)),
      entries(completion.failures).map(([name, reason]) => make("p", "prose failure", make("b", "", `${name} failed: `), asText(reason))),
      listView("Notes", completion.notes),
    ),
    make("div", "tags", tags),
  );
}

function groupView({ group, completions, first }, firstStep, step) {
  const rewards = group.completions.map((completion) => completion.reward).filter(Number.isFinite);
  const mean = sum(rewards) / rewards.length, isGroup = group.completions.length > 1;
  const isFlat = isGroup && group.completions.some(isScored) && !group.is_cut && new Set(rewards).size < 2;
  return make("article", "card group",
    make("header", "",
      make("span", "number", `${isHeldOutShown() ? "Row" : "Group"} ${asText(group.number)}`),
      make("div", "text", promptView(group.prompt), listView("Columns", group.columns)),
      make("div", "tags",
        isFlat && make("span", "tag warn", "flat"),
        group.is_cut ? make("span", "tag", "first completions only") : isGroup && rewards.length > 0 && make("span", "tag", `mean ${figure(mean)}`)),
    ),
    first && completionView(first, 0, firstStep ? stepName(firstStep) : "before training"),
    completions.map((completion) => completionView(completion, group.is_cut ? 0 : difference(completion, first ?? { reward: mean }), first && stepName(step))),
  );
}

function showSamples() {
  const log = chosenLog(), index = Number(byId("sample-position").value), step = log.steps[index];
  byId("stepper").hidden = byId("more-groups").hidden = !step;
  if (!step) {
    fill(byId("groups"));
    return fill(byId("sample-note"), "This run has logged no such samples.");
  }
  const hasFirst = isHeldOutShown() && index > 0;
  const firsts = new Map(hasFirst ? log.steps[0].groups.map((group) => [asText([group.number, group.prompt]), group.completions[0]]) : []);
  const keeps = FILTERS[byId("sample-filter").value], query = byId("sample-search").value;
  const mentions = (value) => (typeof value === "string" ? contains(value, query) : entries(value).some(([, item]) => mentions(item)));
  const matches = step.groups.map((group) => {
    const first = firsts.get(asText([group.number, group.prompt]));
    return { group, first, completions: group.completions.filter((completion) => keeps(completion, first) && (!query || mentions([group.prompt, group.columns, completion]))) };
  }).filter(({ completions }) => completions.length);

  fill(byId("sample-step"), capital(stepName(step.step)));
  byId("sample-position").ariaValueText = stepName(step.step);
  byId("previous").disabled = index === 0;
  byId("next").disabled = index === log.steps.length - 1;
  const noun = isHeldOutShown() ? "row" : "group", total = count(step.groups.length, noun);
  const file = `${byId("sample-log").value}.jsonl`, isThinned = !log.has_every_step || !step.is_whole;
  const thinned = [!log.has_every_step && `only ${count(log.steps.length, "step")}`, !step.is_whole && `only the first ${noun}s of this step`];
  fill(byId("sample-note"), [
    matches.length < step.groups.length ? `${matches.length} of ${total} match.` : `${total}.`,
    hasFirst ? "Arrows compare a reward with the row's first." : !isHeldOutShown() && "Arrows compare a reward with its group's mean; in a flat group all are equal.",
    isThinned && `The samples are thinned: the page holds ${thinned.filter(Boolean).join(", and ")}. ${file} has them all.`,
  ].filter(Boolean).join(" "));
  fill(byId("groups"), matches.slice(0, numGroupsShown).map((match) => groupView(match, log.steps[0].step, step.step)));
  byId("more-groups").hidden = matches.length <= numGroupsShown;
  fill(byId("more-groups"), `Show more (${figure(matches.length - numGroupsShown)} left)`);
}

// Shows the logged step nearest to `step`, or else the last, with no filter.
function chooseStep(step) {
  const steps = chosenLog().steps.map((each) => each.step);
  byId("sample-position").max = steps.length - 1;
  byId("sample-position").value = step == null ? steps.length - 1 : nearestIndex(steps, step);
  const filters = Object.keys(FILTERS).filter((name) => isHeldOutShown() || !name.endsWith("at first"));
  fill(byId("sample-filter"), filters.map((name) => make("option", "", name)));
  numGroupsShown = GROUPS_AT_A_TIME;
  showSamples();
}

function openSamples(run, step) {
  byId("sample-run").value = runs.indexOf(run);
  byId("sample-log").value = "samples";
  byId("sample-search").value = "";
  chooseStep(step);
  byId("samples").scrollIntoView();
}

function setUpSamples() {
  const first = runs.findIndex((run) => run.samples.steps.length || run.eval_samples.steps.length);
  byId("samples").hidden = byId("samples-link").hidden = first < 0;
  if (first < 0) return;
  fill(byId("sample-run"), runs.map((run, value) => Object.assign(make("option", "", run.name), { value })));
  Object.assign(byId("sample-run"), { hidden: !isComparison, value: first });
  byId("sample-log").value = runs[first].samples.steps.length ? "samples" : "eval_samples";
  byId("sample-run").onchange = byId("sample-log").onchange = () => chooseStep();
  byId("sample-position").oninput = byId("sample-filter").onchange = byId("sample-search").oninput = showSamples;
  for (const [id, move] of [["previous", -1], ["next", 1]]) {
    byId(id).onclick = () => {
      byId("sample-position").stepUp(move);
      showSamples();
    };
  }
  byId("more-groups").onclick = () => {
    numGroupsShown *= 4;
    showSamples();
  };
  chooseStep();
}
