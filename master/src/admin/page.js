// Whatever comes from the master goes in as text, never as markup.
"use strict";

const POINTS = 120;
const PAUSE_MS = 1000;
const TIMEOUT_MS = 5000;
const LISTED_KEYS = 50;

const samples = [];
const byId = (id) => document.getElementById(id);
const show = (id, text) => (byId(id).textContent = text);

function scaled(number, base, units) {
  const power = Math.min(Math.floor(Math.log(Math.max(number, 1)) / Math.log(base) + 1e-9), units.length - 1);
  return `${Number((number / base ** power).toPrecision(3))} ${units[power]}`;
}

const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const speed = (bytes) => scaled(bytes, 1000, ["B/s", "kB/s", "MB/s", "GB/s", "TB/s"]);
const percent = (share) => (Number.isNaN(share) ? "none yet" : `${Number((100 * share).toFixed(1))}%`);

function duration(seconds) {
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([it]) => seconds >= 2 * it) ?? [1, "s"];
  return `${Math.floor(seconds / length)} ${unit}`;
}

// Not a number if nothing was looked up.
const hitRate = ({ hits, misses }) => hits.keys / (hits.keys + misses);

const OUTCOMES = [
  ["served"],
  ["in_engine"],
  ["never_stored"],
  ["evicted_recently", "evicted_earlier"],
  ["lost"],
  ["removed"],
  ["after_gap"],
  ["too_slow"],
];
const count = (rows, fields) => rows.flatMap((row) => fields.map((field) => row[field])).reduce((a, b) => a + b, 0);

// Tokens and blocks cannot be added up, so the headline is in tokens if any engine reports those.
function headline(prompts) {
  const hasTokens = prompts.some((row) => row.model !== null);
  const rows = prompts.filter((row) => (row.model !== null) === hasTokens);
  const served = [count(rows, ["served"]), count(rows, ["served", "evicted_recently"])];
  return { unit: hasTokens || rows.length === 0 ? "tokens" : "blocks", asked: count(rows, OUTCOMES.flat()), served };
}

// Not numbers if there has been no prompt in between, or the counts have begun anew.
function sharesSince(before, now) {
  const asked = now.unit === before.unit && now.asked > before.asked ? now.asked - before.asked : NaN;
  return now.served.map((served, series) => (served - before.served[series]) / asked);
}

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

const row = (...cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));

function shape(name, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  Object.entries(attributes).forEach(([key, value]) => made.setAttribute(key, value));
  made.textContent = text;
  return made;
}

function chart(id, top, label) {
  const { width, height } = byId(id).getBoundingClientRect();
  const [left, bottom] = [70, height - 20];
  const x = (index) => width - 2 - ((samples.length - 1 - index) * (width - left)) / POINTS;
  const y = (value) => bottom - (value / top) * (bottom - 8);
  const grid = [0, top / 2, top].flatMap((value) => [
    shape("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    shape("text", { x: 0, y: y(value) + 4 }, label(value)),
  ]);
  const lines = ["first", "second"].map((name, series) => {
    const values = samples.map((sample) => sample[id][series]);
    const start = (index) => (index === 0 || Number.isNaN(values[index - 1]) ? "M" : "L");
    const steps = values.map((value, index) => (Number.isNaN(value) ? "" : `${start(index)}${x(index)} ${y(value)}h0`));
    return shape("path", { class: name, d: steps.join("") });
  });
  const oldest = shape("text", { x: left, y: height - 2 }, "2 min ago");
  const newest = shape("text", { x: width, y: height - 2, "text-anchor": "end" }, "now");
  byId(id).replaceChildren(...grid, ...lines, oldest, newest);
}

function nodeRow(node) {
  return row(
    node.address,
    element("span", { className: node.state === "silent" ? "bad" : "" }, node.state),
    node.version,
    element("meter", { value: node.used_bytes / Math.max(node.capacity_bytes, 1) }),
    `${size(node.used_bytes)} of ${size(node.capacity_bytes)}`,
    size(node.disk_bytes ?? 0),
    speed(node.sent_bytes_per_second),
    speed(node.received_bytes_per_second),
  );
}

function promptRow(prompts) {
  const asked = count([prompts], OUTCOMES.flat());
  return row(
    prompts.tenant,
    prompts.model ?? "not reported",
    `${asked.toLocaleString("en")} ${prompts.model === null ? "blocks" : "tokens"}`,
    ...OUTCOMES.map((fields) => percent(count([prompts], fields) / asked)),
  );
}

const faultRow = ({ text, count, age_seconds }) =>
  row(`${duration(age_seconds)} ago`, count > 1 ? `${text} (${count} times)` : text);

function render({ version, uptime_seconds, keys, totals, nodes, prompts, faults }) {
  const sum = (field) => nodes.reduce((total, node) => total + node[field], 0);
  const throughput = [sum("sent_bytes_per_second"), sum("received_bytes_per_second")];
  const all = headline(prompts);
  samples.push({ all, throughput, shares: sharesSince(samples.at(-1)?.all ?? all, all) });
  samples.splice(0, samples.length - POINTS);

  show("master", `version ${version}, leading for ${duration(uptime_seconds)}`);
  show("served-title", `Prompt ${all.unit} served`);
  show("served", percent(all.served[0] / all.asked));
  show("doubled", percent(all.served[1] / all.asked));
  show("serving", `${nodes.filter((node) => node.state === "serving").length} of ${nodes.length}`);
  show("used", `${size(sum("used_bytes"))} of ${size(sum("capacity_bytes"))}`);
  show("keys", keys.toLocaleString("en"));
  show("evicted", totals.evicted.keys.toLocaleString("en"));
  show("checks", percent(hitRate(totals.checks)));
  show("gets", percent(hitRate(totals.gets)));
  show("read", `read ${speed(throughput[0])}`);
  show("written", `written ${speed(throughput[1])}`);
  const peak = Math.max(1e6, ...samples.flatMap((sample) => sample.throughput));
  const step = 10 ** Math.floor(Math.log10(peak));
  chart("throughput", Math.ceil(peak / step) * step, speed);
  chart("shares", 1, percent);
  byId("prompts").replaceChildren(...(prompts.length ? prompts.map(promptRow) : [row("None yet.")]));
  byId("nodes").replaceChildren(...(nodes.length ? nodes.map(nodeRow) : [row("No node lends memory yet.")]));
  byId("faults").replaceChildren(...(faults.length ? faults.map(faultRow) : [row("None.")]));
}

async function refresh() {
  try {
    const response = await fetch("status", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!response.ok) throw new Error(await response.text());
    render(await response.json());
    byId("trouble").hidden = true;
  } catch (error) {
    show("trouble", `The master does not answer, so these figures are old: ${error.message}`);
    byId("trouble").hidden = false;
  }
  setTimeout(refresh, PAUSE_MS);
}

async function lookUp(key, tenant) {
  const [path, query] = key ? ["query_key", { key }] : ["get_all_keys", { limit: LISTED_KEYS }];
  const response = await fetch(`${path}?${new URLSearchParams({ ...query, tenant })}`);
  if (response.status === 404) return `${key} is not in the store.`;
  if (!key || !response.ok) return (await response.text()) || "There are no keys.";
  const { data } = await response.json();
  return `${key}: ${size(data[0].size_)} on ${data.map((replica) => replica.transport_endpoint_).join(", ")}`;
}

byId("search").addEventListener("submit", async (event) => {
  event.preventDefault();
  show("found", await lookUp(byId("key").value, byId("tenant").value).catch((error) => error.message));
});
refresh();
