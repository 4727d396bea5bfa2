// The sections of the page, from the data that data.py lays out.

const LONG_NAME = 40;

const data = JSON.parse(byId("data").textContent);
const functions = data.functions.map(([title, short, own, total, entries, entriesText], number) => (
  { number, title, short, own, total, entries, entriesText }
));
let functionTable;

function choose(chosen, offset) {
  const hadFocus = byId("source").contains(document.activeElement);
  functionTable.mark(chosen);
  drawSource(chosen, data.listings[chosen.number], linkTo, offset);
  if (!hadFocus && offset === undefined) return;
  byId("source").querySelector(".scroller")?.focus({ preventScroll: true });
  const line = byId("source").querySelector("[aria-current]");
  (line ?? byId("source")).scrollIntoView({ block: line ? "center" : "nearest" });
}

// A function that is not in the page is given by its name.
function linkTo(reference) {
  const target = typeof reference === "number" && functions[reference];
  return target ? link(target.short, () => choose(target), target.title) : reference;
}

// Shows a section, and returns the bar at its top.
function openSection(id) {
  const section = byId(id);
  const title = section.querySelector("h2").textContent;
  section.hidden = false;
  section.append(...(data.cuts[id] ?? []).map((cut) => hint(cut)));
  document.querySelector("nav").append(element("a", { href: `#${id}` }, title));
  return section.querySelector(".bar");
}

function drawSummary() {
  document.title = `${visible(data.title)} · ${document.title}`;
  byId("title").textContent = visible(data.title);
  for (const [label, text] of data.facts) {
    const fact = element("div", {}, element("dt", {}, label), element("dd", {}, text));
    byId("summary").querySelector("dl").append(fact);
  }
  for (const text of data.warnings) {
    const lead = element("strong", {}, "Warning: ");
    byId("summary").append(element("p", { className: "warning" }, lead, text));
  }
}

function drawFunctions() {
  const label = ({ title, short }) => (title.length > LONG_NAME ? short : title);
  const columns = [
    {
      title: "Share",
      about: "Self, as a part of the whole profile",
      key: (row) => row.own,
      cell: (row) => meter(row.own / (data.total || 1)),
    },
    { title: "Self", about: "Its own lines, wherever they were inlined", key: (row) => row.own },
    { title: "With inlined", about: "Self and all inlined into it", key: (row) => row.total },
    { title: "Entries", key: (row) => row.entries, cell: (row) => row.entriesText },
    {
      title: "Function",
      className: "name",
      key: label,
      cell: (row) => link(scopedName(label(row)), () => choose(row), row.title),
    },
  ];
  const bar = openSection("functions");
  functionTable = new Table(bar, "functions", columns, functions, (f) => `${f.title} ${f.short}`);
  byId("source").hidden = false;
  choose(functions[0]);
}

function drawBranches() {
  const rows = data.branches.map(([count, taken, missed, inferred, at, stack, number, offset]) => (
    { count, taken, missed, mark: inferred ? "~" : "", at, stack, number, offset }
  ));
  const columns = [
    { title: "Executions", key: (row) => row.count, cell: (row) => row.mark + whole(row.count) },
    { title: "Taken", key: (row) => row.taken, cell: (row) => meter(row.taken, row.mark) },
    {
      title: "Mispredicted",
      about: "Where the hardware tells",
      key: (row) => row.missed,
      cell: (row) => (row.missed === null ? "-" : meter(row.missed)),
    },
    {
      title: "Position",
      className: "words",
      key: (row) => row.at,
      cell: ({ at, number, offset }) =>
        number === null ? at : link(at, () => choose(functions[number], offset)),
    },
    { title: "Function < inlined into", className: "name", key: (row) => row.stack },
  ];
  new Table(openSection("branches"), "branches", columns, rows, (row) => `${row.at} ${row.stack}`);
}

function drawMemory({ headline, total, kinds }) {
  const top = openSection("memory");
  top.querySelector(".hint").textContent = headline;
  for (const { title, native, rows: arrays } of kinds.toReversed()) {
    const rows = arrays.map(([size, count, lifetime, verdict, frames]) => (
      { size, count, lifetime, verdict, frames }
    ));
    const judgement = [
      {
        title: "Mean lifetime",
        key: (row) => row.lifetime,
        cell: (row) => (row.lifetime === null ? "-" : `${row.lifetime.toFixed(3)} s`),
      },
      { title: "Verdict", className: "words", key: (row) => row.verdict },
    ];
    const columns = [
      { title: "Share", key: (row) => row.size, cell: (row) => meter(row.size / (total || 1)) },
      { title: "Bytes", key: (row) => row.size },
      { title: "Allocations", key: (row) => row.count },
      ...(native ? judgement : []),
      { title: "Site", className: "name", key: (row) => row.frames[0], cell: callStack },
    ];
    const bar = element("div", { className: "bar" }, element("h3", {}, title));
    top.after(bar);
    new Table(bar, title, columns, rows, (row) => `${row.verdict} ${row.frames.join(" ")}`);
  }
}

function callStack({ frames: [leaf, ...callers] }) {
  if (!callers.length) return leaf;
  const lines = callers.map((frame) => element("div", {}, frame));
  return element("details", {}, element("summary", { title: visible(leaf) }, leaf), ...lines);
}

drawSummary();
if (data.flame.length) {
  openSection("flame");
  new FlameGraph(data.flame, functions, data.total, choose);
}
if (functions.length) drawFunctions();
if (data.branches.length) drawBranches();
if (data.memory) drawMemory(data.memory);
