// One function: its callers, its callees, and its lines, each tinted by its count.

const MOST_WARMTH = 50;

class SourcePane {
  constructor(functions, { listings, legend, estimates }, places) {
    Object.assign(this, { functions, listings, legend, estimates, places, pane: byId("source") });
  }

  show(place, reveal) {
    const hadFocus = this.pane.contains(document.activeElement);
    const site = place.call && `${place.call.function.number}:${place.call.offset}`;
    const isNew = place.function !== this.function || site !== this.site || place.missing;
    if (isNew || this.wasMissing) this.draw(place, site);
    this.wasMissing = place.missing;
    const marked = this.rows.get(place.offset);
    this.pane.querySelector("[aria-current]")?.removeAttribute("aria-current");
    if (marked) marked.ariaCurrent = true;
    this.scrollTo(marked ?? (isNew ? this.hottestRow : null));
    if (!reveal) return;
    if (hadFocus || marked) this.scroller?.focus({ preventScroll: true });
    this.pane.scrollIntoView({ block: "nearest" });
    // In a window that is lower than the pane, the line may still be out of sight.
    if (marked?.getBoundingClientRect().bottom > innerHeight) {
      this.scroller.scrollIntoView({ block: "end" });
    }
  }

  scrollTo(row) {
    if (!row) return;
    const { scroller } = this;
    const depth = row.getBoundingClientRect().y - scroller.getBoundingClientRect().y;
    if (depth < 0 || depth + row.offsetHeight > scroller.clientHeight) {
      scroller.scrollTop += depth - scroller.clientHeight / 2;
    }
  }

  draw(place, site) {
    const { pane } = this;
    const listing = this.listings[place.function.number];
    Object.assign(this, { function: place.function, call: place.call, site });
    Object.assign(this, { rows: new Map(), hottestRow: null, scroller: null });
    pane.replaceChildren(element("h2", {}, place.function.title));
    if (place.missing) pane.prepend(warning(`This report has no function ${place.missing}.`));
    if (!listing) {
      pane.append(hint("Its lines are not kept here; autofdo-py show --function prints them."));
      return;
    }
    const counts = listing.inlinedAt[site] ?? listing.counts;
    pane.append(hint([listing.place, listing.headline].filter(Boolean).join(" · ")));
    const doubts = [this.estimates, listing.fewSamples].filter(Boolean).map(sentence);
    if (doubts.length) pane.append(Object.assign(hint(doubts.join(" ")), { id: "doubts" }));
    if (listing.problem) pane.append(hint(`No source, since ${listing.problem}.`));
    if (listing.caveat) pane.append(warning(`Note that ${listing.caveat}.`));
    pane.append(
      element("div", { className: "calls" }, this.callers(listing), this.callees(counts)),
      ...this.scope(listing),
      (this.scroller = this.lines(listing, counts)),
      this.explain(listing, counts),
    );
  }

  // Says which copies of the function the counts are of.
  scope({ copies, inlinedAt }) {
    const say = (...parts) => [element("p", { className: "scope" }, ...parts)];
    const all = `all ${whole(copies)} copies`;
    if (this.site in inlinedAt) {
      const { function: caller, offset } = this.call;
      const where = this.places.link(this.call, `${caller.short} at ${positionLabel(caller, offset)}`);
      const others = this.places.link({ function: this.function }, `Show ${all}`);
      return say("These counts are of the call inlined in ", where, ". ", others);
    }
    return copies > 1 ? say(`These counts are the sum of ${all} of the function.`) : [];
  }

  // A function that is not in the page is given by its name.
  linkTo(reference, rest, from) {
    const target = typeof reference === "number" && this.functions[reference];
    if (!target) return reference;
    return this.places.link({ function: target, ...rest }, breakable(target.short), from);
  }

  calleeLink([callee, , total], offset) {
    const call = total === null ? undefined : { function: this.function, offset };
    return this.linkTo(callee, { call }, offset);
  }

  callers({ callers, moreCallers }) {
    const rows = callers.map(([share, count, reference, offset, isInlined]) => {
      const caller = typeof reference === "number" && this.functions[reference];
      const where = [caller && positionLabel(caller, offset), isInlined && "inlined"];
      const name = [this.linkTo(reference, { offset }), faint(where.filter(Boolean).join(", "))];
      return share === null ? ["?", "?", name] : [meter(share), count ? whole(count) : "", name];
    });
    if (moreCallers) rows.push(["", "", [`and ${whole(moreCallers)} more`]]);
    return callTable("callers", ["Share", "Calls", "Called from"], rows);
  }

  callees(counts) {
    const calls = Object.entries(counts).flatMap(([offset, [, made = []]]) =>
      made.map((call) => ({ call, offset: Number(offset) })),
    );
    calls.sort((a, b) => b.call[1] - a.call[1] || b.call[2] - a.call[2]);
    const rows = calls.map(({ call, offset }) => [
      this.lineLink(offset),
      call[1] === null ? "?" : call[1] ? whole(call[1]) : "",
      [this.calleeLink(call, offset), faint(call[2] === null ? "" : "inlined")],
    ]);
    return callTable("callees", ["Line", "Calls", "Calls to"], rows);
  }

  lineLink(offset) {
    const place = { function: this.function, offset, call: this.call };
    const made = this.places.link(place, lineLabel(this.function, offset));
    return Object.assign(made, { tabIndex: -1, title: "" });
  }

  lines({ text: texts, problem }, counts) {
    const hottest = Object.values(counts).reduce((most, [count]) => Math.max(most, count), 1);
    const body = element("tbody", {});
    let previous = { offset: null, file: null };
    let width = 0;
    const addRow = (figure, label, ...code) => {
      const cells = [figure, label].map((each) => element("td", {}, each));
      const row = element("tr", {}, ...cells, element("td", { className: "code" }, ...code));
      width = Math.max(width, row.lastChild.textContent.length);
      body.append(row);
      return row;
    };
    for (const [offset, text, file = null] of texts) {
      if (file !== previous.file) addRow("", "⋮", faint(`in ${file}:`));
      else if (!problem && (previous.offset ?? offset - 1) !== offset - 1) addRow("", "⋮");
      previous = { offset, file };
      const [count = null, calls = [], notes = []] = counts[offset] ?? [];
      const figure = count === null ? "" : count ? whole(count) : "cold";
      const row = addRow(figure, this.lineLink(offset), text ?? "");
      row.style.setProperty("--warmth", `${MOST_WARMTH * Math.sqrt(count / hottest)}%`);
      if (count) row.className = "counted";
      else row.firstChild.title = count === null ? this.legend.blank : this.legend.cold;
      if (count === hottest) this.hottestRow ??= row;
      this.rows.set(offset, row);
      const indent = `${(text ?? "").match(/^ */)[0]}  ↳ `;
      for (const note of [...calls.map((call) => this.callNote(call, offset)), ...notes]) {
        addRow("", "", indent, ...[note].flat()).className = "note";
      }
    }
    const table = element("table", { ariaLabel: "Count, line and source" }, body);
    table.style.setProperty("--count-width", `${Math.max(whole(hottest).length, 4)}ch`);
    table.style.setProperty("--code-width", `${width}ch`);
    return element("div", { className: "scroller lines", tabIndex: 0 }, table);
  }

  callNote(call, offset) {
    const [, count, total, share] = call;
    const callee = this.calleeLink(call, offset);
    if (count === null) return [total === null ? "calls " : "inlined ", callee, ": ?"];
    if (total === null) {
      return ["calls ", callee, `: ${whole(count)}${share === null ? "" : ` (${percent(share)})`}`];
    }
    const calls = count ? `${whole(count)} calls, ` : "";
    return ["inlined ", callee, `: ${calls}${whole(total)} in its lines`];
  }

  explain({ text, callers }, counts) {
    const lines = text.map(([offset]) => counts[offset] ?? [null]);
    const occurs = {
      cold: lines.some(([count]) => count === 0),
      blank: lines.some(([count]) => count === null),
      inferred: lines.some(([, , notes = []]) => notes.some((note) => note.includes("~"))),
      unseen:
        callers.some(([share]) => share === null) ||
        lines.some(([, calls = []]) => calls.some(([, count]) => count === null)),
    };
    return legend(Object.keys(occurs).flatMap((mark) => (occurs[mark] ? this.legend[mark] : [])));
  }
}

// Each row has two figures, and then the parts of a name.
function callTable(id, titles, rows) {
  const line = (tag, [first, second, name]) => {
    const last = element(tag, { className: "words" }, ...[name].flat());
    return element("tr", {}, element(tag, {}, first), element(tag, {}, second), last);
  };
  const head = element("thead", {}, line("th", titles));
  const body = element("tbody", {}, ...rows.map((row) => line("td", row)));
  const table = element("table", { ariaLabel: id }, head, body);
  return element("div", { id, className: "scroller", hidden: !rows.length }, table);
}
