// Builds the report from its data. Captured text only ever becomes a text node.

/**
 * @typedef {{input: string, seq: number}} Citation
 * @typedef {{seq: number, file?: string, label: string, text: string, gist?: string, cut_from?: number, note?: string}} Part
 * @typedef {{input: number, end?: Citation, time?: number, took?: number, session?: string, id?: string,
 *   title: string, outcome: string, parts: Part[]}} Row
 * @typedef {{input: number, session: string, transport: string, client: string, server: string, revision: string,
 *   calls: number, failed: number, unanswered: number}} Session
 * @typedef {{id: number, caused_by?: number, server: ?string,
 *   rule: string, severity: string, confidence: string, summary: string, advice: string, count: number,
 *   evidence: Citation[]}} Finding
 * @typedef {{group: {tool: string | null}, count: number, errors: number, unanswered: number,
 *   latency_ms: Record<string, number | null>}} Tool
 * @typedef {{verdict: string, reason: string}} Verdict
 * @typedef {{counts: (Verdict & {meaning: string, count: number})[],
 *   rows: (Verdict & {id: string | null, method: string | null, excerpt?: string, evidence: Citation[]})[]}} Comparison
 * @typedef {{version: string, masked: boolean, coverage: {status: string, reasons: string[]}, warnings: string[],
 *   scope: {inputs: {input: string, source: string | null, integrity: string}[]}, shortened: string[],
 *   findings: Finding[], nothing_found: string, tools: Tool[], comparison: Comparison | null, inputs: string[],
 *   messages: number, gaps: number, lost_bytes: number, sessions: Session[], rows: Row[]}} Data
 * @typedef {Node | string} Content
 */

const PAGE = 100;
const MAX_LANES = 16;
const MAX_OPTIONS = 500;
const FILTERS = ["search", "session", "title", "outcome", "slower"];
/** @type {Record<string, string[]>} */
const TONES = {
  good: ["ok", "complete", "verified", "confirmed"],
  bad: ["error", "tool_error", "http_error", "malformed", "stray", "start_failure", "high", "conflict", "mismatch"],
  warn: ["unanswered", "cancelled", "noise", "fragment", "gap", "medium", "partial", "unsealed", "memory_only"],
};

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @type {(id: string) => HTMLInputElement} */
const control = (id) => /** @type {HTMLInputElement} */ (byId(id));

/** @type {Data} */
const data = JSON.parse(byId("data").textContent ?? "");
let matching = data.rows;
let first = 0;

/** Writes what would hide or reorder text as an escape. @type {(text: string) => string} */
const visible = (text) =>
  text.replace(/[^\P{Cc}\n]|\p{Cf}|[\u{e0100}-\u{e01ef}]/gu, (c) => `\\u{${c.codePointAt(0)?.toString(16)}}`);

/** @type {(tag: string, className: string, ...children: Content[]) => HTMLElement} */
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.map((child) => (typeof child === "string" ? visible(child) : child)));
  return node;
}

/** @type {(word: string) => string} */
const tone = (word) => Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "quiet";
/** @type {(word: string) => HTMLElement} */
const badge = (word) => element("span", `badge ${tone(word)}`, word);
/** @type {(value: number) => string} */
const number = (value) => value.toLocaleString("en-US");
/** @type {(value: number, noun: string) => string} */
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
/** @type {(time: number) => string} */
const clock = (time) => new Date(time).toISOString().slice(11, 23);
/** @type {(ms: number | null | undefined) => string} */
const duration = (ms) =>
  ms == null ? "" : ms < 1000 ? `${Number(ms.toPrecision(3))} ms` : `${(ms / 1000).toFixed(1)} s`;
/** Every input has its own `s1`. @type {(row: {input: number, session?: string}) => string} */
const sessionOf = (row) => (data.inputs.length > 1 ? `${fileNumbers.get(data.inputs[row.input])}:` : "") + (row.session ?? "-");

/** A heading that starts with `>` is of numbers. @type {(headings: string[], rows: Content[][]) => HTMLElement} */
function table(headings, rows) {
  /** @type {(tag: string, cells: Content[]) => HTMLElement} */
  const line = (tag, cells) =>
    element("tr", "", ...cells.map((cell, at) => element(tag, headings[at].startsWith(">") ? "number" : "", cell)));
  const head = line("th", headings.map((heading) => heading.replace(">", "")));
  return element("div", rows.length > 25 ? "scroll" : "", element("table", "", head, ...rows.map((cells) => line("td", cells))));
}

/** @type {(id: string, headings: string[], rows: Content[][], none: string) => void} */
function fill(id, headings, rows, none) {
  byId(id).append(rows.length ? table(headings, rows) : element("p", "quiet", none));
}

/** @type {(text: string, follow: () => void) => HTMLElement} */
function link(text, follow) {
  const anchor = element("a", "cite", text);
  anchor.setAttribute("href", "#calls");
  anchor.addEventListener("click", (event) => {
    event.preventDefault();
    follow();
  });
  return anchor;
}

/** The row that holds each record, by file and `seq`. @type {Map<string, Map<number, Row>>} */
const rowOf = new Map(data.scope.inputs.map(({ input }) => [input, new Map()]));
for (const row of data.rows) {
  if (row.end && !rowOf.get(row.end.input)?.has(row.end.seq)) rowOf.get(row.end.input)?.set(row.end.seq, row);
  for (const { file, seq } of row.parts) rowOf.get(file ?? data.inputs[row.input])?.set(seq, row);
}
/** Files are numbered as Coverage lists them. A rotated capture has several. */
const fileNumbers = new Map(data.scope.inputs.map(({ input }, at) => [input, at + 1]));

/** @type {(evidence: Citation[]) => HTMLElement} */
function citations(evidence) {
  const links = evidence.slice(0, 8).map(({ input, seq }) => {
    const row = rowOf.get(input)?.get(seq);
    const text = fileNumbers.size > 1 ? `${fileNumbers.get(input)}:${seq}` : `seq ${seq}`;
    return row ? link(text, () => reveal(row, seq)) : element("span", "cite quiet", text);
  });
  return element("span", "", ...links);
}

function showCoverage() {
  const { status, reasons } = data.coverage;
  const meaning = status === "complete" ? "Nothing is known to have been missed." : `Something may be missing (${reasons.join(", ")}).`;
  const counts = `${count(data.messages, "message")}, ${count(data.gaps, "gap")}, ${count(data.lost_bytes, "byte")} lost.`;
  const secrets = data.masked ? "Recognised secrets are masked." : "Secrets are NOT masked.";
  const hasMemory = data.scope.inputs.some(({ source }) => source === "dump");
  const caution = "Bytes in memory do not prove that a message was sent, and absence from memory proves nothing.";
  byId("coverage").append(
    element("p", "", badge(status), ` ${meaning} ${counts} ${secrets}`),
    ...data.scope.inputs.map(({ input, source, integrity }, at) =>
      element("p", "", badge(integrity), ` ${at + 1}: `, element("code", "", input), ` (${source ?? "unknown source"})`)),
    ...data.warnings.map((warning) => element("p", "warn", `Warning: ${warning}.`)),
    ...data.shortened.map((note) => element("p", "warn shortened", `Shortened: ${note}`)),
    element("p", "quiet", `${hasMemory ? caution : ""} Times are UTC. Made by mcptrace ${data.version}.`),
  );
}

function showSessions() {
  const rows = data.sessions.map((session) => [
    link(sessionOf(session), () => filterBy("session", sessionOf(session))),
    session.transport, session.client, session.server, session.revision,
    ...[session.calls, session.failed, session.unanswered].map(number),
  ]);
  const headings = ["Session", "Transport", "Client", "Server", "Revision", ">Calls", ">Failed", ">Unanswered"];
  fill("sessions", headings, rows, "The evidence names no session.");
}

function showTools() {
  const slowest = Math.max(...data.tools.map((tool) => tool.latency_ms.p95 ?? 0)) || 1;
  const rows = data.tools.map(({ group, count, errors, unanswered, latency_ms: latency }) => {
    const bar = element("div", latency.p95 == null ? "" : "bar");
    bar.style.width = `${(100 * (latency.p95 ?? 0)) / slowest}%`;
    return [
      group.tool == null ? "-" : link(group.tool, () => filterBy("title", `tools/call ${group.tool}`)),
      ...[count, errors, unanswered].map(number),
      ...[latency.p50, latency.p95, latency.p99, latency.max].map(duration),
      element("div", "track", bar),
    ];
  });
  const headings = ["Tool", ">Calls", ">Errors", ">Unanswered", ">p50", ">p95", ">p99", ">Max", "p95 against the slowest"];
  fill("tools", headings, rows, "No tool was called.");
}

function showFindings() {
  const rules = new Map(data.findings.map((finding) => [finding.id, finding.rule]));
  const rows = data.findings.map((finding) => [
    finding.caused_by ? element("span", "quiet", `caused by ${rules.get(finding.caused_by)}`) : badge(finding.severity),
    element("code", "", finding.rule),
    finding.server ?? "",
    element("span", "", finding.summary, " ", element("span", "quiet", finding.advice)),
    finding.confidence,
    number(finding.count),
    citations(finding.evidence),
  ]);
  fill("findings", ["Severity", "Rule", "Server", "What it means", "Confidence", ">Times", "Records"], rows, data.nothing_found);
}

/** @param {Comparison} comparison */
function showComparison({ counts, rows }) {
  byId("comparison").hidden = byId("comparison-link").hidden = false;
  const totals = counts.map((row) => [badge(row.verdict), row.reason, row.meaning, number(row.count)]);
  fill("comparison", ["Verdict", "Reason", "Meaning", ">Messages"], totals, "Neither side holds a message.");
  const notable = rows.map((row) => {
    const message = [row.id && `#${row.id}`, row.method, row.excerpt].filter(Boolean).join(" ");
    return [badge(row.verdict), row.reason, element("code", "", message), citations(row.evidence)];
  });
  fill("comparison", ["Verdict", "Reason", "Message", "Records"], notable, "Memory holds no whole message that the capture lacks.");
}

/** Indents JSON, whole or cut, and changes no token. @type {(text: string) => string} */
function indent(text) {
  let depth = 0;
  const newline = () => "\n" + "  ".repeat(Math.max(0, Math.min(depth, 32)));
  return text.replace(/"(?:[^"\\]|\\.)*"?|\{\}|\[\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return depth++, token + newline();
    if (token === "}" || token === "]") return depth--, newline() + token;
    return token === "," ? token + newline() : token === ":" ? ": " : token.trim();
  });
}

/** @type {(part: Part, cited: boolean) => HTMLElement} */
function showPart({ seq, file, label, text, cut_from, note }, cited) {
  const cut = cut_from ? `; shortened from ${number(cut_from)} bytes, whole with mcptrace show --seq ${seq}` : "";
  const isMessage = ["request", "notification", "response", "error"].includes(label);
  return element("div", cited ? "part cited" : "part",
    element("p", "quiet", `${label}, seq ${seq}${file ? ` of ${file}` : ""}${cut} `, element("span", "warn", note ?? "")),
    element("pre", "", isMessage ? indent(text) : text));
}

/** A row's messages are built only when it is opened. @type {(row: Row, cited?: number) => HTMLElement} */
function showRow(row, cited) {
  const gist = row.parts[0]?.gist ?? "";
  const details = /** @type {HTMLDetailsElement} */ (element("details", "", element("summary", "",
    element("span", "quiet", row.time == null ? "no time" : clock(row.time)),
    element("span", "", sessionOf(row)),
    element("span", "", row.id == null ? "" : `#${row.id}`),
    element("span", "", row.title, " ", element("span", "quiet", gist)),
    element("span", "number", duration(row.took)),
    element("span", tone(row.outcome), row.outcome))));
  const build = () => details.append(...row.parts.map((part) => showPart(part, part.seq === cited)));
  details.open = cited != null;
  if (details.open) build();
  else details.addEventListener("toggle", build, { once: true });
  return details;
}

/** @type {(opened?: Row, cited?: number) => void} */
function showPage(opened, cited) {
  const rows = matching.slice(first, first + PAGE);
  byId("list").replaceChildren(...rows.map((row) => showRow(row, row === opened ? cited : undefined)));
  const range = `${number(first + 1)} to ${number(first + rows.length)} of ${number(matching.length)}`;
  byId("range").textContent = rows.length ? range : "Nothing matches.";
  control("previous").disabled = first === 0;
  control("next").disabled = first + PAGE >= matching.length;
}

function applyFilters() {
  const [search, session, title, outcome, slower] = FILTERS.map((id) => control(id).value);
  const pattern = new RegExp(search.replace(/[^\w\s]/g, "\\$&"), "i");
  matching = data.rows.filter((row) =>
    (!session || sessionOf(row) === session) && (!title || row.title === title) &&
    (!outcome || row.outcome === outcome) && (!slower || (row.took ?? -1) >= Number(slower)) &&
    (!search || pattern.test(row.title) || row.parts.some((part) => pattern.test(part.text))));
  first = 0;
  showPage();
  drawTimeline();
}

/** Sets one filter, or none, and clears the rest. @type {(only?: string, value?: string) => void} */
function filterBy(only, value = "") {
  for (const id of FILTERS) control(id).value = id === only ? value : "";
  applyFilters();
  if (only) byId("calls").scrollIntoView();
}

/** @type {(row: Row, seq: number) => void} */
function reveal(row, seq) {
  if (!matching.includes(row)) filterBy();
  const at = matching.indexOf(row);
  first = at - (at % PAGE);
  showPage(row, seq);
  byId("list").children[at - first].scrollIntoView({ block: "start" });
}

/** The matching calls, in a lane for each method or tool. */
function drawTimeline() {
  const canvas = /** @type {HTMLCanvasElement} */ (byId("chart"));
  const timed = matching.flatMap((row) => (row.time == null ? [] : [{ row, from: row.time, to: row.time + (row.took ?? 0) }]));
  canvas.style.display = timed.length ? "" : "none";
  byId("chart-note").textContent = timed.length
    ? "Green is ok, red failed, amber unanswered or suspect. It follows the filters below; click a call to open it."
    : "Nothing here has a time. Memory holds none.";
  const titles = [...new Set(timed.map(({ row }) => row.title))];
  const lanes = titles.length > MAX_LANES ? [...titles.slice(0, MAX_LANES - 1), "all others"] : titles;
  const laneOf = new Map(titles.map((title, at) => [title, Math.min(at, MAX_LANES - 1)]));
  const start = timed.reduce((least, { from }) => Math.min(least, from), Infinity);
  const span = timed.reduce((most, { to }) => Math.max(most, to - start), 1);
  const [left, step, width] = [210, 18, canvas.clientWidth];
  /** @type {(time: number) => number} */
  const x = (time) => left + ((time - start) / span) * (width - left - 4);
  canvas.width = width * devicePixelRatio;
  canvas.height = (lanes.length + 1) * step * devicePixelRatio;
  const pen = canvas.getContext("2d");
  if (!pen || !timed.length) return;
  const style = getComputedStyle(canvas);
  /** @type {(name: string) => void} */
  const ink = (name) => void (pen.fillStyle = style.getPropertyValue(`--${name}`));
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  ink("line");
  lanes.forEach((_, at) => pen.fillRect(left, at * step + 8, width - left, 1));
  ink("quiet");
  lanes.forEach((title, at) => pen.fillText(visible(title).slice(0, 34), 0, at * step + 13, left - 8));
  for (let tick = 0; tick <= 4; tick++) {
    pen.textAlign = tick === 0 ? "left" : tick === 4 ? "right" : "center";
    pen.fillText(clock(start + (span * tick) / 4), x(start + (span * tick) / 4), lanes.length * step + 14);
  }
  // Failures are drawn last, so that no crowd of good calls covers one.
  for (const name of ["quiet", "good", "warn", "bad"]) {
    ink(name);
    const drawn = new Set();
    for (const { row, from, to } of timed.filter(({ row }) => tone(row.outcome) === name)) {
      const [lane, at, length] = [laneOf.get(row.title) ?? 0, Math.round(x(from)), Math.max(3, Math.round(x(to) - x(from)))];
      const mark = (lane * width + at) * width + length;
      if (!drawn.has(mark)) pen.fillRect(at, lane * step + 3, length, step - 7);
      drawn.add(mark);
    }
  }
  canvas.onclick = ({ offsetX, offsetY }) => {
    /** @type {(call: {from: number, to: number}) => number} */
    const distance = ({ from, to }) => Math.max(x(from) - offsetX, offsetX - x(to), 0);
    const lane = timed.filter(({ row }) => laneOf.get(row.title) === Math.floor(offsetY / step));
    if (!lane.length) return;
    const { row } = lane.reduce((best, call) => (distance(call) < distance(best) ? call : best));
    reveal(row, row.parts[0]?.seq ?? 0);
  };
}

function wireControls() {
  /** @type {[string, (row: Row) => string][]} */
  const choices = [["session", sessionOf], ["title", (row) => row.title], ["outcome", (row) => row.outcome]];
  for (const [id, value] of choices) {
    const values = [...new Set(data.rows.map(value))].slice(0, MAX_OPTIONS).sort();
    byId(id).append(...values.map((text) => new Option(visible(text), text)));
  }
  for (const id of FILTERS) byId(id).addEventListener("input", applyFilters);
  byId("clear").addEventListener("click", () => filterBy());
  byId("previous").addEventListener("click", () => ((first -= PAGE), showPage()));
  byId("next").addEventListener("click", () => ((first += PAGE), showPage()));
  addEventListener("resize", drawTimeline);
}

showCoverage();
showSessions();
showTools();
showFindings();
if (data.comparison) showComparison(data.comparison);
wireControls();
applyFilters();
