// A table that sorts and filters all its rows, and draws them a batch at a time.

const BATCH = 200;

// Case is ignored, and the digits in a text are a number, so that line 9 comes before line 10.
const compareTexts = new Intl.Collator("en", { numeric: true }).compare;

// A column has a `title`, a `key` to sort by and, unless the key is to be shown as it is, a `cell`.
// Columns of text have a `className`. The rows come sorted by the first column.
class Table {
  constructor(bar, what, columns, rows, searchedText) {
    Object.assign(this, { columns, rows, column: columns[0], descending: true, current: null });
    this.filter = element("input", {
      type: "search",
      placeholder: "Filter",
      ariaLabel: `Filter ${what}`,
      oninput: () => this.update(),
      onkeydown: (event) => this.pressInFilter(event),
    });
    this.searched = new Map(rows.map((row) => [row, searchedText(row).toLowerCase()]));
    this.headers = columns.map((column) => {
      const button = element("button", { onclick: () => this.sortBy(column) }, column.title);
      const { className = "", about = "" } = column;
      return element("th", { scope: "col", className, title: about }, button);
    });
    this.body = element("tbody", { onkeydown: (event) => this.press(event) });
    this.more = element("button", { className: "more", onclick: () => this.drawMore() });
    this.none = hint("Nothing matches.");
    const head = element("thead", {}, element("tr", {}, ...this.headers));
    const table = element("table", { ariaLabel: what }, head, this.body);
    this.scroller = element("div", { className: "scroller ranked" }, table, this.more, this.none);
    bar.append(this.filter);
    bar.after(this.scroller);
    this.update();
  }

  sortBy(column) {
    this.descending = column === this.column ? !this.descending : !column.className;
    this.column = column;
    this.update();
  }

  update() {
    const wanted = this.filter.value.toLowerCase().split(/\s+/);
    const { key } = this.column;
    const sign = this.descending ? -1 : 1;
    const compare = this.column.className ? compareTexts : (a, b) => a - b;
    const matches = (row) => wanted.every((word) => this.searched.get(row).includes(word));
    this.matching = this.rows.filter(matches);
    this.matching.sort((first, second) => {
      const [a, b] = [key(first), key(second)];
      return (a === null) - (b === null) || sign * compare(a, b);
    });
    const order = this.descending ? "descending" : "ascending";
    this.headers.forEach((th, n) => (th.ariaSort = this.columns[n] === this.column ? order : null));
    this.none.hidden = this.matching.length > 0;
    this.body.replaceChildren();
    this.scroller.scrollTop = 0;
    this.drawMore();
  }

  drawMore() {
    const drawn = this.body.rows.length;
    for (const row of this.matching.slice(drawn, drawn + BATCH)) {
      const cells = this.columns.map(({ key, cell, className = "" }) =>
        element("td", { className }, cell ? cell(row) : className ? key(row) : whole(key(row))),
      );
      this.body.append(element("tr", {}, ...cells));
    }
    this.controls = [...this.body.querySelectorAll("a, summary")];
    this.controls.forEach((control, n) => (control.tabIndex = n ? -1 : 0));
    const left = this.matching.length - this.body.rows.length;
    this.more.textContent = `Show more (${whole(left)} left)`;
    this.more.hidden = !left;
    this.mark(this.current);
  }

  pressInFilter(event) {
    const [first] = this.controls;
    if (!first || event.isComposing || !["Enter", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    first.focus();
    if (event.key === "Enter") first.click();
  }

  // Tab passes over the rows, which may be thousands, and the arrow keys move among them.
  press(event) {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const next = step && this.controls[this.controls.indexOf(event.target) + step];
    if (!next) return;
    event.preventDefault();
    [event.target.tabIndex, next.tabIndex] = [-1, 0];
    next.focus();
  }

  mark(current) {
    this.current = current;
    [...this.body.rows].forEach((tr, n) => (tr.ariaCurrent = this.matching[n] === current || null));
  }
}
