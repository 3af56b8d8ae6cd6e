// All that the page knows: its address, what was typed, how each button's work went, and the
// server's answers. Views are functions of these, and are drawn again whenever one changes.

const SNAPSHOT = JSON.parse(document.getElementById("snapshot").textContent);
const typed = SNAPSHOT ? {} : JSON.parse(sessionStorage.typed ?? "{}");
const works = new Map(); // By a button's key: {busy}, {result} or {error}.
const answers = new Map(); // By address: {answer, lasting}.

const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const query = (values) => new URLSearchParams(Object.entries(values).filter(([, v]) => v != null));
const go = (values) => (location.hash = query(values));

// Change the address, but add nothing to the browser's history.
function amend(values) {
  history.replaceState(null, "", `#${query(values)}`);
}

function remember(key, value) {
  typed[key] = value;
  if (!SNAPSHOT) sessionStorage.typed = JSON.stringify(typed);
  draw();
}

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${localStorage.token}` };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
    throw new Error("callgrove ui does not answer. Start it again.");
  });
  if (!response.ok) {
    const answer = await response.json().catch(() => ({ error: response.statusText }));
    throw new Error(answer.error);
  }
  return response;
}

// An answer lasts until the next refresh, or with a `version`, for as long as that is the same.
function get(route, values = {}, read = (response) => response.json()) {
  if (SNAPSHOT) return fromSnapshot(route, values);
  const address = `${route}?${query(values)}`;
  if (!answers.has(address)) {
    const entry = { lasting: "version" in values, answer: request(address).then(read) };
    entry.answer.catch(() => (entry.lasting = false));
    answers.set(address, entry);
  }
  return Object.assign(answers.get(address), { used: true }).answer;
}

async function fromSnapshot(route, { kind, step, only }) {
  const found = { ...SNAPSHOT, episodes: SNAPSHOT.episodes[`${kind}/${step}/${only}`], job: null }[route];
  if (found === undefined) throw new Error("This report does not hold that. callgrove ui shows all of a run.");
  return found;
}

function refresh() {
  for (const [address, entry] of answers) entry.lasting && entry.used ? (entry.used = false) : answers.delete(address);
  return draw();
}

async function post(route, body) {
  return (await request(route, { method: "POST", body: JSON.stringify(body) })).json();
}

async function perform(key, work) {
  works.set(key, { busy: true });
  draw();
  const outcome = await work().then((result) => ({ result }), (error) => ({ error }));
  await refresh(); // First, so that the button is not offered again beside a stale status.
  works.set(key, outcome);
  draw();
}
