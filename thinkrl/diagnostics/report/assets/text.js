"use strict";
// Text and numbers as they are shown. Every element that holds a run's text is made by `make`.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const runs = report.runs.map((run, index) => ({
  ...run,
  look: `colour-${index % 8} dash-${Math.floor(index / 8)}`,
  curves: new Map(run.curves.map((curve) => [curve.name, curve])),
  settings: new Map(run.settings),
  isShown: true,
}));
const isComparison = runs.length > 1;

// Control characters and direction overrides would hide or reorder what the model wrote.
function visible(text) {
  return String(text).replace(
    /\r(?!\n)|[\0-\x08\v\f\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu,
    (character) => "\\u" + character.charCodeAt(0).toString(16).padStart(4, "0"),
  );
}

// Replaces an element's content. Parts that are false, null or undefined are left out.
function fill(element, ...content) {
  const parts = content.flat(Infinity).filter((part) => part != null && part !== false);
  element.replaceChildren(...parts.map((part) => (part instanceof Node ? part : visible(part))));
  return element;
}

function make(tag, className, ...content) {
  return fill(Object.assign(document.createElement(tag), { className }), content);
}

function shape(tag, attributes, ...content) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, content);
}

function button(className, label, onclick) {
  return Object.assign(make("button", className, label), { onclick });
}

function runName(run) {
  return make("span", `run ${run.look}`, make("i", "swatch"), make("bdi", "", run.name));
}

function asText(value) {
  return typeof value === "string" ? value : (JSON.stringify(value) ?? "");
}

function figure(value, digits = 3) {
  if (!Number.isFinite(value)) return "none";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) {
    return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e").replace(/^-/, "\u2212");
  }
  const precision = size >= 10 ** digits ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits };
  return (value || 0).toLocaleString("en-US", precision).replace("-", "\u2212");
}

// Three decimals, as in the summary that `thinkrl train` prints.
function score(value) {
  const isPlain = value === 0 || (Math.abs(value) >= 1e-3 && Math.abs(value) < 1000);
  return isPlain ? value.toFixed(3).replace("-", "\u2212") : figure(value);
}

function signed(value, format = score) {
  return (value > 0 ? "+" : "") + format(value);
}

function percent(share) {
  if (!Number.isFinite(share)) return "none";
  return share > 0 && share < 0.001 ? "<0.1%" : `${figure(Math.round(share * 1000) / 10)}%`;
}

function duration(seconds) {
  if (seconds < 1) return seconds < 0.001 ? "<1 ms" : `${figure(seconds * 1000, 2)} ms`;
  if (seconds < 99.5) return `${figure(seconds, 2)} s`;
  const whole = Math.round(seconds), minutes = Math.round(seconds / 60);
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${figure(Math.floor(minutes / 60))} h ${minutes % 60} min`;
}

function count(number, noun) {
  return `${number.toLocaleString("en-US")} ${noun}${number === 1 ? "" : "s"}`;
}

const stepName = (step) => `step ${step.toLocaleString("en-US")}`;
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const contains = (text, query) => text.toLowerCase().includes(query.trim().toLowerCase());
