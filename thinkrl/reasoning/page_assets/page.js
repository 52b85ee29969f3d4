"use strict";

const KINDS = {
  right: ["\u2713", "right"],
  wrong: ["\u2717", "wrong"],
  ungraded: ["\u25cf", "ungraded"],
  cut_off: ["\u2026", "cut off"],
  pruned: ["\u2298", "pruned"],
  invalid: ["!", "invalid"],
};
const byId = (id) => document.getElementById(id);
const problems = JSON.parse(byId("problems").textContent);
let nodes = [];
let levels = [];
let selected = null;

// Control characters and direction overrides would hide or reorder what the model wrote.
function visible(text) {
  return String(text).replace(
    /\r(?!\n)|[\0-\x08\v\f\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu,
    (character) => "\\u" + character.charCodeAt(0).toString(16).padStart(4, "0"),
  );
}

function make(tag, className, ...content) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...content.map((part) => (part instanceof Node ? part : visible(part))));
  return element;
}

function grade({ correct }) {
  return correct == null ? "ungraded" : correct ? "right" : "wrong";
}

function mark(kind) {
  const element = make("span", `mark ${kind}`, KINDS[kind][0]);
  element.role = "img";
  element.ariaLabel = KINDS[kind][1];
  return element;
}

function verdict(kind) {
  return make("span", `mark ${kind}`, KINDS[kind].join(" "));
}

function facts(values) {
  return Object.entries(values)
    .filter(([, value]) => value != null)
    .map(([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value)));
}

function rounded(number) {
  return number == null ? null : Number(number.toPrecision(3));
}

function pathTo(node) {
  return node.parent ? [...pathTo(node.parent), node] : [node];
}

function chosenEnd() {
  return nodes.findLast((node) => node.chosen) ?? nodes[0];
}

function prepare(node, parent) {
  nodes.push(node);
  node.parent = parent;
  node.depth = parent ? parent.depth + 1 : 0;
  node.kind = node.status === "finished" ? grade(node) : node.status;
  node.below = node.height = 0;
  for (const child of node.children) {
    prepare(child, node);
    node.below += child.below + 1;
    node.height = Math.max(node.height, child.height + 1);
    node.leadsRight ||= child.leadsRight || child.kind === "right";
  }
  // With long branches first, the chosen path is straight and dead ends pack in beside it.
  node.children.sort((a, b) => b.chosen - a.chosen || b.height - a.height);
}

// Packing level by level keeps a deep beam search about as narrow as its widest level.
function place(node) {
  const level = (levels[node.depth] ??= []);
  node.lane = Math.max(node.parent?.lane ?? 0, (level.at(-1)?.lane ?? -1) + 1);
  level.push(node);
  return [node, ...(node.folded ? [] : node.children.flatMap(place))];
}

// The units are lanes and levels, so the lines stretch with the grid that holds the nodes.
function drawEdge(node) {
  const [from, to, y] = [node.parent.lane + 0.2, node.lane + 0.2, node.depth];
  node.edge = document.createElementNS(byId("edges").namespaceURI, "path");
  node.edge.setAttribute("d", `M${from} ${y - 0.55} v0.07 L${to} ${y - 0.07} v0.12`);
  node.edge.classList.toggle("chosen", node.chosen);
  return node.edge;
}

function drawNode(node, topScore) {
  const box = (node.box = make("div", `node ${node.kind}${node.chosen ? " chosen" : ""}`));
  const text = node.parent ? node.text.trim().slice(0, 200) : "Start";
  if (node.kind in KINDS) box.append(mark(node.kind));
  if (node.score != null) {
    box.append(make("b", "", node.score.toFixed(Math.abs(node.score) < 10 ? 2 : 0)));
    box.style.setProperty("--share", `${(100 * Math.max(node.score, 0)) / topScore}%`);
  }
  box.append(make("span", "text", text));
  if (node.children.length) {
    const toggle = make("span", "toggle", node.folded ? "+" : "\u2212");
    toggle.ariaHidden = true;
    box.append(toggle);
    box.ariaExpanded = !node.folded;
    if (node.folded) {
      box.append(make("span", "inside", `${node.below} more `, node.leadsRight ? mark("right") : ""));
    }
  }
  box.role = "treeitem";
  box.ariaLevel = node.depth + 1;
  if (node.chosen) box.ariaDescription = "on the chosen path";
  box.title = visible(text);
  box.style.gridArea = `${node.depth + 1} / ${node.lane + 1}`;
  box.onclick = ({ target }) => {
    if (target.matches(".toggle, .inside")) toggleFold(node);
    select(node);
    focusSelected();
  };
  return box;
}

function drawTree() {
  levels = [];
  const shown = place(nodes[0]);
  const lanes = 1 + Math.max(...levels.map((level) => level.at(-1).lane));
  const topScore = nodes.reduce((top, node) => Math.max(top, node.score ?? 0), 1);
  const [tree, edges] = [byId("tree"), byId("edges")];
  edges.setAttribute("viewBox", `0 0 ${lanes} ${levels.length}`);
  edges.replaceChildren(...shown.slice(1).map(drawEdge));
  tree.style.setProperty("--lanes", lanes);
  tree.style.setProperty("--levels", levels.length);
  tree.replaceChildren(edges, ...shown.map((node) => drawNode(node, topScore)));
  fit();
}

function fit() {
  const [tree, canvas] = [byId("tree"), byId("canvas")];
  tree.style.setProperty("--zoom", 1);
  if (!byId("fit").checked) return;
  const room = [canvas.clientWidth / tree.offsetWidth, canvas.clientHeight / tree.offsetHeight];
  tree.style.setProperty("--zoom", Math.min(1, ...room));
}

function toggleFold(node) {
  node.folded = !node.folded && node.children.length > 0;
  drawTree();
}

function foldWhere(test) {
  for (const node of nodes) node.folded = node.children.length > 0 && test(node);
  drawTree();
  select(pathTo(selected).find((node) => node.folded) ?? selected);
}

function drawStep(node) {
  const numbers = facts({
    Step: node.depth,
    Score: rounded(node.score),
    Prior: rounded(node.prior),
    Visits: node.visits || null,
    Value: rounded(node.value),
    Answer: node.answer,
    Status: node.kind in KINDS ? verdict(node.kind) : null,
  });
  const text = make("p", "prose", node.parent ? node.text.trimEnd() : "Nothing is written yet.");
  return make("li", node.chosen ? "chosen" : "", make("dl", "", ...numbers), text);
}

function select(node) {
  selected = node;
  const path = pathTo(node);
  if (path.slice(0, -1).some((step) => step.folded)) {
    for (const step of path.slice(0, -1)) step.folded = false;
    drawTree();
  }
  for (const other of levels.flat()) {
    other.box.classList.toggle("trail", path.includes(other));
    other.edge?.classList.toggle("trail", path.includes(other));
    other.box.ariaSelected = other === node;
    other.box.tabIndex = other === node ? 0 : -1;
  }
  const where = node.parent ? `Solution up to step ${node.depth}` : "Start";
  byId("position").textContent = where + (node.parent && node.chosen ? " (chosen path)" : "");
  const steps = byId("steps");
  steps.replaceChildren(...(node.parent ? path.slice(1) : path).map(drawStep));
  steps.scrollTop = steps.lastChild.offsetTop;
}

function focusSelected() {
  selected.box.focus({ preventScroll: true });
  selected.box.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function onKey(event) {
  const level = levels[selected.depth];
  const moves = {
    ArrowUp: selected.parent,
    ArrowDown: selected.children[0],
    ArrowLeft: level[level.indexOf(selected) - 1],
    ArrowRight: level[level.indexOf(selected) + 1],
    Home: nodes[0],
    End: chosenEnd(),
  };
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "Enter" || event.key === " ") toggleFold(selected);
  else if (!(event.key in moves)) return;
  event.preventDefault();
  select(moves[event.key] ?? selected);
  focusSelected();
}

function showProblem(index) {
  const problem = problems[index];
  nodes = [];
  prepare(JSON.parse(byId(`tree-${index}`).textContent), null);
  document.querySelector("main").hidden = false;
  byId("name").replaceChildren(`Problem ${index + 1} `, verdict(grade(problem)));
  byId("facts").replaceChildren(
    ...facts({
      Answer: problem.answer ?? "none",
      Expected: problem.gold,
      Tokens: problem.tokens,
      "Steps tried": nodes.length - 1,
      "Right leaves": problem.correct == null ? null : nodes.filter((n) => n.kind === "right").length,
    }),
  );
  byId("prompt").textContent = visible(problem.prompt);
  drawTree();
  select(chosenEnd());
  for (const id of ["prompt", "canvas", "steps"]) byId(id).scrollTo(0, 0);
}

function drawRow(problem, index) {
  const input = Object.assign(make("input", ""), { type: "radio", name: "problem" });
  input.onchange = () => showProblem(index);
  const text = make("span", "text", problem.prompt.slice(0, 200));
  const row = make("label", "", input, mark(grade(problem)), make("span", "number", index + 1), text);
  return byId("list").appendChild(row);
}

function filter() {
  const [query, outcome] = [byId("search").value.trim().toLowerCase(), byId("outcome").value];
  problems.forEach((problem, index) => {
    const text = [problem.prompt, problem.answer, problem.gold].join("\n").toLowerCase();
    rows[index].hidden = !text.includes(query) || (outcome !== "" && outcome !== grade(problem));
    // A hidden row that stayed checked would keep Tab from reaching the others.
    rows[index].firstChild.disabled = rows[index].hidden;
  });
  const count = rows.filter((row) => !row.hidden).length;
  byId("count").textContent = `Showing ${count} of ${rows.length}`;
}

const rows = problems.map(drawRow);
byId("legend").append(...Object.keys(KINDS).map(verdict));
byId("search").oninput = byId("outcome").onchange = filter;
byId("unfold").onclick = () => foldWhere(() => false);
byId("fold").onclick = () => foldWhere((node) => node.depth > 0 && !node.chosen);
byId("fit").onchange = window.onresize = fit;
byId("tree").onkeydown = onKey;
filter();
rows[0]?.click();
