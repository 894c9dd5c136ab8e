"use strict";
const REFRESH_SECONDS = 3;
const STATUS_TIMEOUT_SECONDS = 5;
const ANSWER_GRACE_SECONDS = 10; // Beyond the question's own timeout.
const LONGEST_TIMEOUT = 600;
const PRECISIONS = ["fp64", "fp32", "tf32", "fp16", "bf16", "int8", "fp8"];
// These say where and how to ask. Every other field describes one workload, and is cleared with it.
const KEPT_FOR_ANY_WORKLOAD = ["workload", "device", "tolerance", "language", "effort", "timeout"];
const byId = id => document.getElementById(id);
const form = byId("ask");
let token = "";
let lastStatusTime = null;
let nextRefresh = null;
let latestRefresh = 0;
let latestQuestion = null;

// The daemon is unreachable or needs its token. An outage ends when the status next loads.
class Outage extends Error {}

// Create an element. String children become text nodes, so no outside text is ever read as markup.
function tag(name, className, ...children) {
  const element = document.createElement(name);
  element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

function button(label, action, className = "") {
  const element = tag("button", className, label);
  element.addEventListener("click", () => action(element));
  return element;
}

// Replace an element's children, changing only what differs so that a refresh keeps what the user has selected.
function update(parent, ...children) {
  const present = [...parent.childNodes];
  [...tag("div", "", ...children).childNodes].forEach(fresh => {
    const old = present.shift();
    if (!old) parent.append(fresh);
    else if (old.isEqualNode(fresh)) return;
    else if (old.cloneNode().isEqualNode(fresh.cloneNode())) update(old, ...fresh.childNodes);
    else if (!(isSelectedReading(old) && fresh instanceof Text)) old.replaceWith(fresh);
  });
  present.forEach(old => old.remove());
}

// Return whether the user has selected text in this node of a device's card.
function isSelectedReading(node) {
  const {isCollapsed, anchorNode, focusNode} = getSelection();
  return !isCollapsed && [anchorNode, focusNode].includes(node) && byId("devices").contains(node);
}

// Format a value in the largest unit that it reaches. `steps` lists [size, unit], largest first.
function scaled(value, steps) {
  const [size, unit] = steps.find(([size]) => value >= size) ?? steps.at(-1);
  return `${Number((value / size).toPrecision(3))} ${unit}`;
}
const rate = value => scaled(value, [[1e12, "Top/s"], [1e9, "Gop/s"], [1e6, "Mop/s"]]);
const bytes = value => scaled(value, [[1e12, "TB"], [1e9, "GB"], [1e6, "MB"]]);
const age = value =>
  value < 60 ? "under a minute" : value < 7200 ? `${Math.round(value / 60)} min` : `${Math.round(value / 3600)} h`;

// Fetch a route's JSON within a timeout. Throws an Outage if the daemon itself is unavailable.
async function request(path, seconds, method = "GET") {
  const headers = token ? {Authorization: `Bearer ${token}`} : {};
  const options = {method, headers, signal: AbortSignal.timeout(1000 * seconds)};
  let response, text;
  try {
    // A header cannot hold other characters, and no daemon's token does.
    response = /^[ -~]*$/.test(token) ? await fetch(path, options) : new Response("", {status: 401});
    text = await response.text();
  } catch {
    throw new Outage(options.signal.aborted
      ? `The daemon has not answered in ${seconds} s, and may be hung.`
      : "The daemon cannot be reached, and may have stopped.");
  }
  byId("unlock").hidden = response.status !== 401;
  if (response.status === 401) throw new Outage(token ? "That token is wrong." : "This daemon needs its token.");
  if (!response.headers.get("Content-Type")?.includes("json")) {
    throw new Outage(`Something other than the daemon answered, with status ${response.status}.`);
  }
  const reply = JSON.parse(text);
  if (response.status === 503 && reply.detail.includes("stopping")) throw new Outage("The daemon is stopping.");
  if (!response.ok) throw new Error(reply.detail);
  return reply;
}

// Convert a terminal message to nodes: backticks become code, and suggested flags become buttons.
function prose(text, question) {
  return text.split(/`([^`]*)`/).flatMap((part, index) =>
    index % 2 ? [tag("code", "", part)] : question ? withButtons(part, question) : [part]);
}

// Turn the flags in a text into buttons. Adjacent flags share one, as in "--library cupy --precision fp16".
function withButtons(text, question) {
  const parts = [];
  let end = 0, changes = {}, inCommand = false;
  for (const match of text.matchAll(/(?<![\w-])--([a-z][a-z-]*)(?=(?: ('[^']*'|[\w.:+/-]*\w))?)/g)) {
    const [flag, name, word] = match;
    const input = form.querySelector(`[name="${name}"]`);
    if (!input) continue;
    const before = text.slice(end, match.index);
    const joined = before === " " && parts.length > 0;
    // In a sentence the next word may be prose. In a whole command it is always the flag's value.
    if (!joined) inCommand = before.endsWith("precadvisor recommend ");
    const takesWord = input.type !== "checkbox" && word !== undefined && (inCommand || accepts(input, word));
    let label = takesWord ? `${flag} ${word}` : flag;
    end = match.index + label.length;
    if (joined) {
      label = `${parts.pop().textContent} ${label}`;
    } else {
      parts.push(before);
      // A command that names no effort runs trials.
      changes = inCommand && question.effort === "estimate" ? {effort: ""} : {};
    }
    const value = input.type === "checkbox" ? "true" : takesWord ? word.replace(/^'|'$/g, "") : null;
    const own = changes = withValue(changes, name, value);
    parts.push(button(label, () => applySuggestion(question, own), "suggestion"));
  }
  return [...parts, text.slice(end)];
}

// Return the question with one more value. A repeatable flag keeps its earlier values too.
function withValue(question, name, value) {
  const gathers = question[name] && form.elements.namedItem(name)?.hasAttribute("data-several");
  return {...question, [name]: gathers ? [question[name], value].filter(Boolean).join(",") : value};
}

// Return whether a word looks like a value of this input, and not like prose.
function accepts(input, word) {
  const choices = [...(input.list ?? input).options ?? []].map(option => option.value);
  return choices.includes(word) || /^(\d|cpu$|auto$|mps$|(cuda|gpu|xpu):\d)/.test(word);
}

// Apply a suggestion to the form and ask again, or focus the field if the suggestion has no value.
function applySuggestion(question, changes) {
  const open = Object.keys(changes).find(name => changes[name] === null);
  fillForm({...question, ...Object.fromEntries(Object.entries(changes).filter(([, value]) => value !== null))});
  if (open && byId("more").contains(form.elements[open])) byId("more").open = true;
  form.scrollIntoView({block: "nearest"});
  if (open) form.elements[open].focus();
  else ask();
}

// Build the list of an answer's reasons and warnings.
function reasons(listed, question) {
  const item = ({text, warning}) =>
    tag("li", warning ? "warning" : "", warning && tag("b", "", "Warning: "), ...prose(text, question));
  return tag("ul", "findings", ...listed.map(item));
}

function bar(precision, evidence, share) {
  const element = tag("div", `bar ${precision} ${evidence}`);
  element.style.width = `${100 * share}%`;
  return element;
}

function peakRows(peak, top) {
  const cell = tag("td", "", bar(peak.precision, peak.evidence, peak.ops_per_second / top));
  cell.colSpan = 4;
  const row = tag("tr", "",
    tag("th", "", peak.precision),
    tag("td", "", peak.unit + (peak.native ? "" : ", emulated")),
    tag("td", "number", (peak.lower_bound ? "≥ " : "") + rate(peak.ops_per_second)),
    tag("td", "number quiet", peak.evidence));
  return [row, tag("tr", "", cell)];
}

// Build a bar chart of the fastest peak for each precision and unit.
function peakChart(peaks) {
  const fastest = new Map();
  for (const peak of [...peaks].sort((a, b) => a.ops_per_second - b.ops_per_second)) {
    fastest.set(`${peak.precision} ${peak.unit}`, peak);
  }
  const rank = peak => PRECISIONS.indexOf(peak.precision);
  const shown = [...fastest.values()].sort((a, b) => rank(a) - rank(b) || b.unit.localeCompare(a.unit));
  const top = Math.max(...shown.map(peak => peak.ops_per_second));
  return tag("table", "peaks", ...shown.flatMap(peak => peakRows(peak, top)));
}

// Build the list of a device's live readings.
function readings(device) {
  const shown = [
    ["load", device.utilisation, share => `${Math.round(100 * share)}%`],
    ["clock", device.clock_hz, hertz => `${Math.round(hertz / 1e6)} MHz`],
    ["temperature", device.temperature_celsius, degrees => `${Math.round(degrees)} °C`],
    ["power", device.power_watts, watts => `${Math.round(watts)} W`],
    ["power mode", device.power_mode, String],
    ["throttled by", device.throttle_reasons, reasons => reasons.join(", ") || "nothing"],
  ].filter(([, value]) => value != null);
  const item = ([name, value, format]) => tag("li", "", tag("span", "quiet", name), format(value));
  return tag("ul", "readings", ...shown.map(item));
}

function deviceCard(device, measurements) {
  const probed = measurements.find(each => each.device === device.id && !each.workload);
  const facts = [
    device.architecture,
    device.memory_bytes && bytes(device.memory_bytes),
    device.compute_units && `${device.compute_units} units`,
    device.api,
    device.threads && `${device.threads} threads`,
    device.driver_version && `driver ${device.driver_version}`,
    probed && `probed ${age(probed.age_seconds)} ago`,
  ];
  const heading = tag("h3", "", device.name, " ", tag("small", "", device.id));
  const summary = tag("p", "quiet", facts.filter(Boolean).join(", "));
  return tag("article", "", heading, summary, readings(device), peakChart(device.peaks));
}

function adviceTable({headings, rows}) {
  const top = Math.max(...rows.filter(row => row.usable).map(row => row.speedup));
  const pick = rows.find(row => row.picked);
  const outcome = row => row.picked ? "picked" : !row.usable ? "refused" : row.speedup > pick?.speedup ? "lost" : "";
  const cells = (name, texts) =>
    texts.map((text, index) => tag(name, headings[index].replace(" ", "-") || "remark", text));
  const line = row => {
    const [precision, evidence] = ["precision", "evidence"].map(name => row.cells[headings.indexOf(name)]);
    return tag("tr", outcome(row),
      tag("td", "pick", row.picked && "▸"),
      ...cells("td", row.cells),
      tag("td", "share", row.usable && row.speedup && bar(precision, evidence, row.speedup / top)));
  };
  const heading = tag("tr", "", tag("th", "pick"), ...cells("th", headings), tag("th", "share"));
  return tag("table", "settings", heading, ...rows.map(line));
}

// Build the card for an answer. `opened` holds the page's versions of --explain and --code.
function adviceCard(advice, question, opened = {}) {
  const view = opened.explain ? advice.explained : advice.short;
  const code = opened.code ? advice.program : view.code;
  const reopen = wanted => {
    const fresh = Object.assign(adviceCard(advice, question, wanted), {source: card.source});
    card.replaceWith(fresh);
    fresh.querySelector(".more button")?.focus({preventScroll: true});
  };
  const offers = [...view.more.matchAll(/--(\w+) ([^;.]+)/g)].filter(([, flag]) => !opened[flag]).map(
    ([, flag, gives]) => button(gives.replace(/^\w+/, "Show"), () => reopen({...opened, [flag]: true}), "plain"));
  const card = tag("article", "",
    tag("h3", "", ...prose(view.headline, question)),
    view.summary && tag("p", "", ...prose(view.summary, question)),
    view.rows.length && adviceTable(view),
    view.legend && tag("p", "quiet", view.legend),
    reasons(view.reasons, question),
    code && codeBlock(code),
    tag("div", "more", ...offers, (opened.explain || opened.code) && button("Show less", () => reopen({}), "plain")));
  return card;
}

// Build a block of code with a Copy button. The Clipboard API is not available over plain HTTP.
function codeBlock(code) {
  const block = tag("pre", "", code);
  const copy = button("Copy", clicked => {
    getSelection().selectAllChildren(block);
    clicked.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => { clicked.textContent = "Copy"; }, 2000);
  }, "plain");
  return tag("div", "code", copy, block);
}

// Show the standing advice. A card is rebuilt only when its advice changes, so that it stays expanded.
function showStanding(listed) {
  const cards = [...byId("standing").children];
  for (const advice of listed) {
    const old = cards.shift(), source = JSON.stringify(advice);
    if (old?.source === source) continue;
    const card = Object.assign(adviceCard(advice, advice.asked), {source});
    if (old) old.replaceWith(card);
    else byId("standing").append(card);
  }
  cards.forEach(card => card.remove());
  byId("standing-title").hidden = !listed.length;
}

function showStatus(status) {
  const waiting = status.queued ? `, with ${status.queued} more waiting` : "";
  document.title = `${status.machine} - precadvisor`;
  update(byId("machine"), status.machine);
  update(byId("state"), status.measuring ? `Working on ${status.measuring}${waiting}.` : "Idle.");
  update(byId("version"), `precadvisor ${status.version}.`);
  update(byId("findings"), reasons(status.findings));
  update(byId("devices"), ...status.devices.map(device => deviceCard(device, status.measurements)));
  showStanding(status.advice);
  byId("status").hidden = false;
}

// Load and show the status, or a banner if that fails, and schedule the next refresh.
async function refresh() {
  if (document.hidden && lastStatusTime) return;
  const own = ++latestRefresh;
  let trouble = "";
  try {
    const status = await request("page/status", STATUS_TIMEOUT_SECONDS);
    if (own !== latestRefresh) return;
    showStatus(status);
    lastStatusTime = new Date();
    document.querySelectorAll(".outage").forEach(message => message.replaceWith(message.afterwards));
  } catch (error) {
    if (own !== latestRefresh) return; // A request from during an outage may fail after the outage.
    trouble = error.message + (lastStatusTime ? ` What is shown is from ${lastStatusTime.toLocaleTimeString()}.` : "");
    update(byId("state"));
  }
  update(byId("trouble"), trouble);
  byId("trouble").hidden = !trouble;
  document.body.classList.toggle("stale", Boolean(trouble));
  clearTimeout(nextRefresh);
  nextRefresh = setTimeout(refresh, 1000 * REFRESH_SECONDS);
}

// Build an error message. One about an outage is replaced by `afterwards` once the daemon is back.
function failure(error, question, ...afterwards) {
  const message = tag("p", "refusal", ...prose(error.message, question));
  message.classList.toggle("outage", error instanceof Outage);
  return Object.assign(message, {afterwards: tag("p", "quiet", ...afterwards)});
}

// Send the form's question, and show the answer.
async function ask() {
  const given = [...new FormData(form)].filter(([, value]) => value.trim());
  // `refresh` applies to this request only, and is not kept in the form or the address.
  const question = latestQuestion = Object.fromEntries(given.filter(([name]) => name !== "refresh"));
  form.elements.refresh.checked = false;
  history.replaceState(null, "", `?${new URLSearchParams(question)}`);
  byId("answer").replaceChildren(tag("p", "quiet", "Working on it…"));
  const timeout = Number(question.timeout ?? form.elements.timeout.placeholder);
  const seconds = Math.ceil(timeout > 0 && timeout < LONGEST_TIMEOUT ? timeout : LONGEST_TIMEOUT);
  const shown = await request(`page/answer?${new URLSearchParams(given)}`, seconds + ANSWER_GRACE_SECONDS).then(
    advice => adviceCard(advice, question),
    error => failure(error, question, "That question got no answer. ",
      button("Ask again", () => applySuggestion(question, {}), "suggestion")));
  if (question === latestQuestion) byId("answer").replaceChildren(shown);
  refresh();
}

// Describe a finished probe. It succeeds even if a device was too busy, so its warnings are shown.
function probeOutcome({findings}) {
  const warnings = findings.filter(finding => finding.severity !== "info").map(
    ({message, fix}) => ({text: `${message} ${fix ?? ""}`, warning: true}));
  return tag("div", "", tag("p", "quiet", `The probe ended at ${new Date().toLocaleTimeString()}.`), reasons(warnings));
}

async function probe() {
  byId("probe").disabled = true;
  byId("probed").replaceChildren(tag("p", "quiet", "Probing…"));
  byId("probed").replaceChildren(await request("v1/probe", LONGEST_TIMEOUT, "POST").then(
    probeOutcome, error => failure(error, null, "The last probe did not finish.")));
  byId("probe").disabled = false;
  refresh();
}

function fillForm(question) {
  form.reset();
  for (const input of form.querySelectorAll("[name]")) {
    const value = question[input.name];
    if (input.type === "checkbox") input.checked = /^(true|1|yes|on|)$/i.test(value ?? false);
    else if (value != null) input.value = Array.isArray(value) ? value.join(input.name === "shape" ? "x" : ",") : value;
  }
  fitFormToWorkload();
  // Open "More options" if any is set, so that no hidden option affects the question.
  const isSet = input => input.type === "checkbox" ? input.checked : input.value;
  if ([...byId("more").querySelectorAll("[name]:enabled")].some(isSet)) byId("more").open = true;
}

// Show only the fields that the chosen workload takes.
function fitFormToWorkload() {
  const {workload, shape} = form.elements;
  workload.selectedIndex = Math.max(workload.selectedIndex, 0);
  shape.placeholder = workload.selectedOptions[0].dataset.shape;
  for (const label of form.querySelectorAll("[data-workloads]")) {
    label.hidden = label.control.disabled = !label.dataset.workloads.split(" ").includes(workload.value);
  }
}

form.addEventListener("submit", event => {
  event.preventDefault();
  ask();
});
form.elements.workload.addEventListener("change", () =>
  fillForm(Object.fromEntries(KEPT_FOR_ANY_WORKLOAD.map(name => [name, form.elements[name].value]))));
byId("unlock").addEventListener("submit", event => {
  event.preventDefault();
  token = event.target.elements.token.value.trim();
  refresh();
});
byId("probe").addEventListener("click", probe);
document.addEventListener("visibilitychange", refresh);
// The address fills the form in, but does not ask: another site's link must not start work.
fillForm([...new URLSearchParams(location.search)].reduce((kept, pair) => withValue(kept, ...pair), {}));
refresh();
