// One function's lines, each tinted by its count.

const MOST_WARMTH = 0.5;

// `linkTo` makes an element of a reference to a function. `wanted` is a line offset to point out.
function drawSource(chosen, listing, linkTo, wanted) {
  const pane = byId("source");
  pane.replaceChildren(element("h2", {}, chosen.title));
  if (!listing) {
    pane.append(hint("Its lines are not kept here; autofdo-py show --function prints them."));
    return;
  }
  const callers = listing.callers.flatMap(([caller], n) => [
    n ? ", " : "Inlined into ",
    linkTo(caller),
  ]);
  if (listing.moreCallers) callers.push(` and ${whole(listing.moreCallers)} more`);
  if (listing.place) pane.append(hint(listing.place));
  if (callers.length) pane.append(hint(...callers));
  if (listing.problem) pane.append(hint(`No source, since ${listing.problem}.`));

  const hottest = listing.lines.reduce((most, [, , , count]) => Math.max(most, count), 1);
  const body = element("tbody", {});
  let previous = null;
  let hottestRow = null;
  for (const [offset, number, text, count, inlined, targets, moreCalls] of listing.lines) {
    if (!listing.problem && previous !== null && offset !== previous + 1) {
      body.append(sourceRow(null, "⋮", ""));
    }
    previous = offset;
    const row = sourceRow(count, `${number ?? (offset < 0 ? offset : `+${offset}`)}`, text ?? "");
    row.style.setProperty("--warmth", MOST_WARMTH * Math.sqrt(count / hottest));
    row.ariaCurrent = offset === wanted || null;
    if (count === hottest) hottestRow ??= row;
    body.append(row);
    const indent = (text ?? "").match(/^ */)[0];
    const addCall = (...parts) => {
      const call = element("span", { className: "call" }, `${indent}  ↳ `, ...parts);
      body.append(sourceRow(null, "", call));
    };
    for (const [callee, total] of inlined) addCall("inlined ", linkTo(callee), ` ${whole(total)}`);
    for (const [callee, calls, share] of targets) {
      addCall("calls ", linkTo(callee), ` ${whole(calls)} (${percent(share)})`);
    }
    if (moreCalls) addCall(`and ${whole(moreCalls)} more`);
  }
  const table = element("table", { ariaLabel: "Count, line and source" }, body);
  table.style.setProperty("--count-width", `${Math.max(whole(hottest).length, 4)}ch`);
  const scroller = element("div", { className: "scroller", tabIndex: 0 }, table);
  pane.append(scroller);
  const depth = (hottestRow ?? table).getBoundingClientRect().y - table.getBoundingClientRect().y;
  if (depth > scroller.clientHeight) scroller.scrollTop = depth - scroller.clientHeight / 2;
}

function sourceRow(count, label, code) {
  const figure = count === null ? "" : count ? whole(count) : "cold";
  return element(
    "tr",
    {},
    element("td", { className: count ? "" : "faint" }, figure),
    element("td", { className: count ? "" : "faint" }, label),
    element("td", { className: "code" }, code),
  );
}
