// The sections of the page, from the data that html_report.py lays out.

const LONG_NAME = 40;

const data = JSON.parse(byId("data").textContent);
const functions = data.functions.map((row, number) => {
  const [title, short, tag, file, line, own, total, entries, entriesText] = row;
  const key = visible(tag ? `${short}.${tag}` : short);
  return { number, key, title, short, file, line, own, total, entries, entriesText };
});
const places = new Places(functions, (place, reveal) => {
  functionTable.mark(place.function);
  sourcePane.show(place, reveal);
});
const sourcePane = new SourcePane(functions, data, places);
let functionTable;

// Shows a section, and returns the bar at its top.
function openSection(id) {
  const section = byId(id);
  const title = section.querySelector("h2").textContent;
  section.hidden = false;
  section.append(...(data.cuts[id] ?? []).map((cut) => hint(cut)));
  // Following the link would take the function and line out of the address.
  const onclick = (event) => {
    event.preventDefault();
    section.scrollIntoView();
    section.querySelector("input, [tabindex='0']")?.focus({ preventScroll: true });
  };
  document.querySelector("nav").append(element("a", { href: `#${id}`, onclick }, title));
  return section.querySelector(".bar");
}

function drawSummary() {
  document.title = `${visible(data.title)} · ${document.title}`;
  byId("title").textContent = visible(data.title);
  const [verdict, advice] = data.verdict;
  const findings = [...data.warnings, ...data.reasons].map((text) => element("li", {}, text));
  byId("verdict").className = verdict;
  byId("verdict").append(element("strong", {}, advice), element("ul", {}, ...findings));
  const addFact = (label, ...parts) => {
    const fact = element("div", {}, element("dt", {}, label), element("dd", {}, ...parts));
    byId("summary").querySelector("dl").append(fact);
  };
  for (const [label, text] of data.facts) addFact(label, text);
  if (!data.hottest) return;
  const [number, offset, count] = data.hottest;
  const owner = functions[number];
  const label = `${positionLabel(owner, offset)} in ${owner.short}`;
  const line = places.link({ function: owner, offset }, label);
  const heading = places.link({ function: owner, offset }, "hottest line");
  addFact(Object.assign(heading, { tabIndex: -1 }), line, `, with a count of ${whole(count)}`);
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
    {
      title: "Entries",
      about: "How often it was called, inlined or not",
      key: (row) => row.entries,
      cell: (row) => row.entriesText,
    },
    {
      title: "Function",
      className: "name",
      key: label,
      cell: (row) => {
        const name = places.link({ function: row }, scopedName(label(row)));
        return element("div", { className: "named" }, name, faint(row.file));
      },
    },
  ];
  const bar = openSection("functions");
  const searched = ({ title, short, file }) => `${title} ${short} ${file}`;
  functionTable = new Table(bar, "functions", columns, functions, searched);
  functionTable.scroller.after(legend([data.unit, ...data.entriesLegend]));
  byId("source").hidden = false;
}

function drawBranches() {
  const rows = data.branches.map((row) => {
    const [count, taken, missed, isCountInferred, isTakenInferred, at, stack, number, offset] = row;
    const marks = [isCountInferred, isTakenInferred].map((inferred) => (inferred ? "~" : ""));
    return { count, taken, missed, marks, at, stack, number, offset };
  });
  const columns = [
    { title: "Executions", key: (row) => row.count, cell: (row) => row.marks[0] + whole(row.count) },
    { title: "Taken", key: (row) => row.taken, cell: (row) => meter(row.taken, row.marks[1]) },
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
        number === null ? at : places.link({ function: functions[number], offset }, at),
    },
    { title: "Function < inlined into", className: "name", key: (row) => row.stack },
  ];
  new Table(openSection("branches"), "branches", columns, rows, (row) => `${row.at} ${row.stack}`);
}

function drawMemory({ headline, total, kinds, doubts }) {
  const top = openSection("memory");
  top.querySelector(".hint").textContent = headline;
  for (const { title, native, rows: arrays } of kinds.toReversed()) {
    const rows = arrays.map(([size, count, live, lifetime, verdict, site, stacks]) => (
      { size, count, live, lifetime, verdict, site, stacks }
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
      {
        title: "Live at exit",
        about: "The bytes that were never freed",
        key: (row) => row.live,
        cell: (row) => (row.live === null ? "-" : whole(row.live)),
      },
      ...(native ? judgement : []),
      { title: "Site", className: "name", key: (row) => row.site, cell: callStacks },
    ];
    const bar = element("div", { className: "bar" }, element("h3", {}, title));
    top.after(bar);
    const searched = (row) => [row.verdict, row.site, ...row.stacks.flat()].join(" ");
    new Table(bar, title, columns, rows, searched);
  }
  byId("memory").append(...doubts.map((text) => element("p", { className: "hint doubt" }, text)));
}

function callStacks({ site, stacks }) {
  if (!stacks.length) return site;
  const lines = stacks.flatMap(([heading, ...frames]) => [
    element("div", { className: "stack" }, heading),
    ...frames.map((frame) => element("div", {}, frame)),
  ]);
  return element("details", {}, element("summary", { title: visible(site) }, site), ...lines);
}

drawSummary();
if (data.flame.length) {
  openSection("flame");
  new FlameGraph(data.flame, functions, data.total, (chosen) =>
    places.go({ function: chosen }, { reveal: false }),
  );
}
if (functions.length) drawFunctions();
if (data.branches.length) drawBranches();
if (data.memory) drawMemory(data.memory);
if (functions.length) places.follow();
