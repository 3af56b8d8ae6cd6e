// One run: its tabs, and what can be done with it.

async function runView(where) {
  const job = await get("job", { name: where.run }), hasJob = ["running", "stopping"].includes(job?.state);
  const run = await get("run", { name: where.run }).catch((error) => {
    if (!job) throw error;
  });
  if (!run) {
    const title = el("div.title", el("h1", where.run), badge(job.state === "running" ? "starting" : job.state), hasJob && stopView(where.run));
    return [title, jobView(job, true)];
  }

  const tasks = ["Held-out tasks", () => tasksView(run, where)], episodes = ["Episodes", () => episodesView(run, where)];
  const settings = ["Settings", () => table(["Setting", "Value"], Object.entries(run.settings))];
  const tabs = run.scores ? { scores: ["Scores", () => scoresView(run.scores)], tasks, episodes, settings } : {
    curves: ["Curves", () => charts([run], where)],
    tasks,
    episodes,
    findings: [`Findings ${run.findings.length || ""}`, () => findingsView(run.findings)],
    settings,
  };
  const tab = Object.hasOwn(tabs, where.tab) ? where.tab : Object.keys(tabs)[0];
  const labels = Object.fromEntries(Object.entries(tabs).map(([key, [label]]) => [key, label]));
  const body = await Promise.resolve().then(tabs[tab][1]).catch(problem);
  const isStarting = job?.state === "running" && job.action !== "export" && run.process !== job.process;
  const facts = `${run.algorithm}, ${run.model}, ${run.scores ? "task" : "step"} ${run.step} of ${run.steps}${run.best ? `, best at ${run.best}` : ""}`;
  const controls = hasJob || run.status === "running" ? stopView(run.name) : controlsView(run);
  return [
    el("div.title", el("h1", run.name), badge(isStarting ? "starting" : run.status), el("span.muted", facts), !SNAPSHOT && !run.scores && controls),
    job && jobView(job, job.action === "export" || job.state === "failed"),
    el("div.tabs", choices("tab", labels, tab, { run: where.run })),
    el("div", { key: tab }, body),
  ];
}

function scoresView(scores) {
  if (!scores.categories) return el("p.muted", "The scores are shown once every task is done.");
  const figures = (accuracy, interval) => [percent(accuracy), interval.map(percent).join(" to ")];
  const averages = Object.entries(scores.intervals).map(([name, interval]) => [name, ...figures(scores[name], interval)]);
  const categories = Object.entries(scores.categories).map(([name, one]) => [name, one.tasks, ...figures(one.accuracy, one.interval)]);
  return [
    scores.trained_on > 0 && el("p", `The model was trained on ${scores.trained_on} of these tasks, so its scores do not compare with the leaderboard's.`),
    averages.length > 0 && table(["Average", "Accuracy", "95%"], averages),
    scores.pass_hat && table(["k", "pass^k"], Object.entries(scores.pass_hat).map(([k, share]) => [k, percent(share)])),
    table(["Category", "Tasks", "Accuracy", "95%"], categories),
  ];
}

function findingsView(findings) {
  if (!findings.length) return el("p.muted", "No problem was found.");
  return findings.map(({ code, message, fix }) =>
    el("div.card.finding", el("h3", code.replaceAll("_", " ")), el("p.text", message), el("p", el("b", "Fix: "), fix)));
}

const JOB_STATES = { running: "is running", stopping: "is stopping", done: "is done", stopped: "was stopped", failed: "failed" };

// Once it is open, only its reader closes it.
function jobView({ id, action: what, state, log }, open) {
  opened[id] ||= open;
  const ontoggle = ({ target }) => target.lastChild.scrollTo(0, target.lastChild.scrollHeight);
  return el("details.job", { key: id, open: opened[id], ontoggle },
    el("summary", `The last ${what} ${JOB_STATES[state]}`), el("pre", { follow: true, tabindex: 0 }, log || (state === "running" ? "Loading…" : "It wrote nothing.")));
}

const opened = {};
const trusts = (run) => Boolean(typed[`trust ${run.name}`]);

// The steps whose weights the run has, as a menu's options. The newest is first.
function weightsOf(run) {
  return run.weights.map(({ step, names }) => [step, `step ${step}${names.length ? ` (${names.join(", ")})` : ""}`]);
}

// What was chosen from a menu if that is still on offer, or else the first.
const chosen = (key, options) => (options.find(([value]) => String(value) === typed[key]) ?? options[0])?.[0];

function stopView(name) {
  return el("div.controls", action("button", "Stop", `act ${name}`, () => post("stop", { name })), failure(`act ${name}`));
}

function controlsView(run) {
  const name = run.name, key = `act ${name}`, trust = trusts(run), until = `until ${name} ${run.version}`;
  const weights = weightsOf(run), formats = ["hf", "adapter", "gguf"].map((one) => [one, one]);
  const step = chosen(`weights ${name} ${run.version}`, weights), format = chosen("format", formats);
  return el("div.controls",
    action("button", "Resume", key, () => post("resume", { name, trust, steps: Number(typed[until]) || null })),
    el("span.muted", "until"), field("input", until, { type: "number", min: 1, "aria-label": "Resume until step" }, run.steps),
    weights.length > 0 && [
      action("button", "Export", key, () => post("export", { name, trust, step, format })),
      menu("Weights", weights, step, (to) => remember(`weights ${name} ${run.version}`, to)),
      menu("Format", formats, format, (to) => remember("format", to)),
    ],
    el("label", checkbox(`trust ${name}`), " Trust the code that it names"), failure(key));
}
