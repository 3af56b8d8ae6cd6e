// The parts that several views use.

function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 0.001 || size >= 1e6)) return value.toExponential(1);
  return String(size >= 1000 ? Math.round(value) : Number(value.toPrecision(3)));
}

const percent = (value) => (value == null ? "–" : `${(100 * value).toFixed(1)}%`);
const signed = (value, format = number) => (value > 0 ? "+" : "") + format(value);
const link = (values, ...children) => el("a", { href: `#${query(values)}` }, children);
const badge = (status, text = status, title = null) => el("span.badge", { "data-status": status, title }, text);
const problem = (error, ...more) => el("p.problem", { role: "alert" }, error.message, more);

// A row's `key`, if it has one, keeps its elements with it when the order changes.
function table(headings, rows, spec = "table") {
  const head = el("thead", el("tr", headings.map((heading) => el("th", {}, heading))));
  const body = el("tbody", rows.map((row) => el("tr", { key: row.key }, row.map((cell) => el("td", {}, cell)))));
  return el("div.scroll", el(spec, head, body));
}

// Links that each change one key of the address.
function choices(key, options, current, base) {
  return el("nav.choices", Object.entries(options).map(([value, label]) =>
    el("a", { href: `#${query({ ...base, [key]: value })}`, "aria-current": value === current && "true" }, label)));
}

// `options` are pairs of a value and its label.
function menu(label, options, value, choose) {
  const onchange = ({ target }) => choose(target.value);
  return el("select", { "aria-label": label, value, onchange }, options.map(([one, text]) => el("option", { value: one }, text)));
}

// An input whose text is `typed[key]`.
function field(spec, key, attributes = {}, initial = "") {
  const oninput = ({ target }) => remember(key, target.value);
  return el(spec, { key, spellcheck: "false", value: typed[key] ?? initial, oninput, ...attributes });
}

function checkbox(key, attributes = {}) {
  const onchange = ({ target }) => remember(key, target.checked);
  return el("input", { type: "checkbox", checked: Boolean(typed[key]), onchange, ...attributes });
}

// A button that waits for its work. `failure(key)` shows what went wrong.
function action(spec, label, key, work) {
  return el(spec, { key: label, type: "button", disabled: Boolean(works.get(key)?.busy), onclick: () => perform(key, work) }, label);
}

function failure(key) {
  const onclick = () => (works.delete(key), draw());
  return works.get(key)?.error && problem(works.get(key).error, " ", el("button", { onclick }, "Dismiss"));
}
