// Making elements. Text from a profile only ever enters the page through these.

const byId = (id) => document.getElementById(id);
const whole = (number) => number.toLocaleString("en-US");
const percent = (share) => `${(100 * share).toFixed(1)}%`;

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

function link(text, onclick, title = "") {
  return element("button", { className: "link", onclick, title: visible(title) }, text);
}

function meter(share, prefix = "") {
  const made = element("span", { className: "meter" }, prefix + percent(share));
  made.style.setProperty("--fill", percent(share));
  return made;
}
