// The page's address names the function and line on show, so Back, reload and links return to it.

// A place has a `function`. It may have a line `offset`, and a `call` at which it is inlined,
// which is a place in the caller.
class Places {
  // `show` draws a place, and is told whether to bring it into view.
  constructor(functions, show) {
    this.byKey = new Map(functions.map((each) => [each.key, each]));
    this.first = { function: functions[0] };
    this.show = show;
    if (functions.length) addEventListener("popstate", () => this.follow());
  }

  follow() {
    const query = new URLSearchParams(location.hash.slice(1));
    const read = (name, line) => {
      const found = this.byKey.get(query.get(name));
      const number = Number.parseInt(query.get(line));
      const offset = Number.isNaN(number) ? undefined : number - (found?.line ?? 0);
      return found && { function: found, offset };
    };
    const place = read("function", "line");
    const missing = place ? null : query.get("function");
    this.current = place ? { ...place, call: read("in", "at") } : { ...this.first, missing };
    this.show(this.current, query.has("function"));
  }

  address(place) {
    const query = new URLSearchParams();
    const write = (name, line, { function: { key, line: first }, offset }) => {
      query.set(name, key);
      if (offset !== undefined) query.set(line, (first ?? 0) + offset);
    };
    write("function", "line", place);
    if (place.call) write("in", "at", place.call);
    return `#${query}`.replaceAll("%3A", ":");
  }

  // `from` is the line of the present function that is being left, to which Back will return.
  go(place, { from, reveal = true } = {}) {
    if (from !== undefined) {
      history.replaceState(null, "", this.address({ ...this.current, offset: from }));
    }
    if (location.hash !== this.address(place)) history.pushState(null, "", this.address(place));
    this.current = place;
    this.show(place, reveal);
  }

  link(place, label, from) {
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      this.go(place, { from });
    };
    const title = visible(place.function.title);
    return element("a", { href: this.address(place), onclick, title }, label);
  }
}

function lineLabel({ line }, offset) {
  return line === null ? `${offset < 0 ? "" : "+"}${offset}` : `${line + offset}`;
}

function positionLabel(owner, offset) {
  return (owner.line === null ? "" : `${owner.file}:`) + lineLabel(owner, offset);
}
