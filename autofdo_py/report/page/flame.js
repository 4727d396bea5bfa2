// The flame graph. Only the frames that are wide enough to see, at the present zoom, are elements.

const FRAME_HEIGHT = 22;
const LEAST_WIDTH = 0.002;
const LEAST_LABELLED_WIDTH = 0.02;

class FlameGraph {
  // Each frame is [parent, function, total], and comes after its parent and its wider siblings.
  constructor(frames, functions, total, onChoose) {
    const all = { title: "all", short: "all" };
    this.root = { function: all, total, depth: 0, children: [] };
    this.onChoose = onChoose;
    const nodes = [];
    for (const [above, number, total] of frames) {
      const parent = nodes[above] ?? this.root;
      const depth = parent.depth + 1;
      nodes.push({ function: functions[number], total, parent, depth, children: [] });
      parent.children.push(nodes.at(-1));
    }
    this.draw(this.root);
  }

  zoom(node) {
    this.draw(node);
    this.buttons.get(node).focus();
    if (node !== this.root) this.onChoose(node.function);
  }

  draw(zoomed) {
    this.zoomed = zoomed;
    this.buttons = new Map();
    for (let outer = zoomed.parent; outer; outer = outer.parent) {
      this.addButton(outer, 0, 1).className = "outer";
    }
    this.addSubtree(zoomed, 0);
    Object.assign(this.buttons.get(zoomed), { tabIndex: 0, ariaCurrent: true });
    const depth = Math.max(...[...this.buttons.keys()].map((node) => node.depth));
    byId("frames").style.height = `${(depth + 1) * FRAME_HEIGHT}px`;
    byId("frames").replaceChildren(...this.buttons.values());
    this.describe(zoomed);
  }

  addSubtree(node, left) {
    this.addButton(node, left, node.total / this.zoomed.total);
    for (const [n, child] of node.children.entries()) {
      const width = child.total / this.zoomed.total;
      // A profile may have no wide function at all, and the keyboard must still get in.
      if (width < LEAST_WIDTH && (node !== this.zoomed || n >= 1 / LEAST_WIDTH)) break;
      this.addSubtree(child, left);
      left += width;
    }
  }

  addButton(node, left, width) {
    const { short } = node.function;
    const button = element(
      "button",
      {
        tabIndex: -1,
        ariaLabel: this.summary(node),
        onclick: () => this.zoom(node),
        onfocus: () => this.describe(node),
        onmouseenter: () => this.describe(node),
        onkeydown: (event) => this.press(event, node),
      },
      width < LEAST_LABELLED_WIDTH ? "" : scopedName(short),
    );
    const top = `${node.depth * FRAME_HEIGHT}px`;
    Object.assign(button.style, { top, left: `${100 * left}%`, width: `${100 * width}%` });
    // A function has one colour wherever it is inlined.
    const hash = [...short].reduce((sum, c) => (31 * sum + c.codePointAt(0)) % 997, 0);
    button.style.setProperty("--hue", 8 + (hash % 34));
    if (width < LEAST_WIDTH) button.className = "sliver";
    if (!node.parent) button.className = "outer";
    this.buttons.set(node, button);
    return button;
  }

  press(event, node) {
    const beside = (step) => {
      const row = [...this.buttons.keys()].filter((other) => other.depth === node.depth);
      return row[row.indexOf(node) + step];
    };
    const focus = (next) => this.buttons.get(next)?.focus();
    const action = {
      ArrowLeft: () => focus(beside(-1)),
      ArrowRight: () => focus(beside(1)),
      ArrowUp: () => focus(node.parent),
      ArrowDown: () => focus(node.children.find((child) => this.buttons.has(child))),
      Escape: () => this.zoom(this.zoomed.parent ?? this.root),
    }[event.key];
    if (!action || event.altKey || event.metaKey) return;
    event.preventDefault();
    action();
  }

  summary({ total, function: { title } }) {
    return visible(`${percent(total / this.root.total)} · ${whole(total)} · ${title}`);
  }

  describe(node) {
    byId("frame-details").textContent = this.summary(node);
  }
}
