// Views describe the page as plain values, and `patch` changes only what differs from the last
// description. So focus, scrolling, selections and open details outlive a refresh.
// Text only ever enters the page as a text node.
"use strict";

const SVG = "http://www.w3.org/2000/svg";

// el("p.muted", {title: "..."}, "text", child); the attributes may be left out.
function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  return new Described(tag, { class: classes.join(" ") || null, ...attributes }, children);
}

const svg = (tag, attributes, ...children) => new Described(tag, attributes, children, SVG);

class Described {
  constructor(tag, attributes, children, namespace) {
    Object.assign(this, { tag, attributes, children, namespace });
  }

  create() {
    return this.namespace ? document.createElementNS(this.namespace, this.tag) : document.createElement(this.tag);
  }
}

// A child is the same one as before if it has the same `key`, or else the same tag, class and turn.
function patch(parent, children) {
  const wanted = new Map(), turns = {};
  for (const child of [children].flat(Infinity).filter((one) => one || one === 0)) {
    const kind = child instanceof Described ? `${child.tag} ${child.attributes.class} ${child.attributes.key}` : "text";
    wanted.set(`${kind} ${(turns[kind] = (turns[kind] ?? 0) + 1)}`, child);
  }
  const kept = new Map();
  for (const node of [...parent.childNodes]) wanted.has(node.identity) ? kept.set(node.identity, node) : node.remove();
  let next = parent.firstChild;
  for (const [identity, child] of wanted) {
    const node = kept.get(identity) ?? Object.assign(child.create?.() ?? new Text(), { identity });
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (child instanceof Described) update(node, child);
    else retext(node, String(child));
  }
}

function retext(node, text) {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text !== node.data) node.appendData(text.slice(node.data.length)); // It keeps a selection.
}

// With `follow`, an element that is scrolled to its end stays there as it grows.
function update(node, { attributes, children }) {
  const before = node.described ?? {};
  const follows = attributes.follow && node.scrollTop + node.clientHeight >= node.scrollHeight - 4;
  node.described = attributes;
  patch(node, children);
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name];
    if (name.startsWith("on")) node[name] = value;
    else if (name === "style") Object.assign(node.style, value);
    else if (name === "value" && node.tagName !== "OPTION") node.value === String(value) || (node.value = value);
    else if (name === "checked" || name === "defaultValue") node[name] = value;
    else if (value === before[name] || name === "key" || name === "follow") continue;
    else if (value === false || value == null) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  if (follows) node.scrollTop = node.scrollHeight;
}
