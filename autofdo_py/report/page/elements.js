// Making elements. Text from a profile only ever enters the page through these.

const byId = (id) => document.getElementById(id);
const whole = new Intl.NumberFormat("en-US").format;
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

// Control characters could hide text, or reorder what stands around them.
function visible(text) {
  return text.replace(/[\p{Cc}\p{Cf}\p{Cs}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.map((child) => (typeof child === "string" ? visible(child) : child)));
  return made;
}

function hint(...children) {
  return element("p", { className: "hint" }, ...children);
}

function faint(text) {
  return element("span", { className: "faint" }, text);
}

function warning(...children) {
  return element("p", { className: "warning" }, ...children);
}

function legend(meanings) {
  return element("p", { className: "hint legend" }, meanings.join(" · "));
}

// Where room is short, the scopes give way before the function's own name does.
function scopedName(name) {
  const [, scopes = "", own] = name.match(/^((?:\(anonymous namespace\)|[^(])*::)?(.*)$/s);
  const parts = [element("span", {}, scopes), element("span", {}, own)];
  return element("span", { className: "scoped" }, ...parts);
}

// If a name has to wrap, it does so between its words.
function breakable(name) {
  const words = name.split(/(?<=_|::)(?!_)/);
  return element("span", {}, ...words.flatMap((word, n) => (n ? [element("wbr", {}), word] : word)));
}

function meter(share, prefix = "") {
  const made = element("span", { className: "meter" }, prefix + percent(share));
  made.style.setProperty("--fill", percent(share));
  return made;
}
