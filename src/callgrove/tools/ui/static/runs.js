// All the runs, and several compared.

async function runsView() {
  const { root, runs, starting } = await get("runs");
  const ticked = runs.map((run) => run.name).filter((name) => typed[`tick ${name}`]).sort();
  const onclick = () => go({ compare: JSON.stringify(ticked) });
  const rows = [...starting.map((name) => ({ name, status: "starting" })), ...runs].map((run) => Object.assign([
    run.steps && checkbox(`tick ${run.name}`, { "aria-label": `Compare ${run.name}` }),
    link({ run: run.name }, run.name), badge(run.status, run.status, run.error), run.algorithm, run.model,
    run.steps && `${run.step} / ${run.steps}`, number(run.reward), heldOut(run.held_out),
  ], { key: run.name }));
  return [
    el("div.title", el("h1", "Runs"), el("span.muted", root), el("div.controls", el("button", { disabled: ticked.length < 2, onclick }, "Compare"))),
    rows.length
      ? table(["", "Run", "Status", "Algorithm", "Model", "Step", "Reward", "Held out"], rows)
      : el("p.muted", "There are none yet. ", link({ new: 1 }, "Start one.")),
  ];
}

function heldOut(found) {
  if (!found) return "–";
  const text = found.figure === "accuracy" ? percent(found.value) : `${found.figure} ${number(found.value)}`;
  return [text, el("span.muted", ` at step ${found.step}`)];
}

async function compareView(where) {
  const asked = await Promise.allSettled(JSON.parse(where.compare).map((name) => get("run", { name })));
  const runs = asked.map((one) => one.value).filter(Boolean);
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))].filter((key) => key !== "out");
  const differing = keys.filter((key) => new Set(runs.map((run) => run.settings[key])).size > 1);
  const names = runs.map((run, index) => link({ run: run.name }, el("span", { style: { color: colour(index) } }, `● ${run.name}`)));
  const rows = differing.map((key) => [key, ...runs.map((run) => run.settings[key] ?? "–")]);
  return [
    el("div.title", el("h1", "Compared"), runs.length > 1 && !rows.length && el("span.muted", "Their settings are the same.")),
    asked.filter((one) => one.reason).map((one) => el("p.muted", one.reason.message)),
    table(["Setting", ...names], rows),
    charts(runs, where),
  ];
}
