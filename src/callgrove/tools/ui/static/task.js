// One held-out task: its whole episodes, and a form to try it again with other words.

async function taskView(run, where) {
  const found = await get("task", { name: run.name, task: where.task, step: where.step, version: `${run.version} ${run.evaluated.at(-1)}` });
  const sides = await Promise.all(found.sides.map(async ({ step, group }) =>
    el("div.side", { key: step }, el("h2", run.scores ? "" : `Step ${step}`), await groupView(group, run.name, "none"))));
  return [
    el("p", link({ ...where, task: null }, "← All tasks")),
    el("div.sides", sides),
    !run.scores && trialView(run, where.task, found),
  ];
}

function trialView(run, task, { prompt, system, tools, expected }) {
  const key = `try ${run.name} ${task}`, edits = Object.entries(typed).filter(([name, text]) => name.startsWith(`${key} `) && text != null);
  const trial = JSON.stringify([key, edits.sort()]); // So that a reply is shown only beside the words that got it.
  const { busy, result } = works.get(trial) ?? {};
  const edited = (name, original) => ((typed[`${key} ${name}`] ?? original) === original ? null : typed[`${key} ${name}`]);
  const box = (label, name, original) => el("label", { key: name }, label, field("textarea", `${key} ${name}`, { rows: 2, "aria-label": label }, original));
  const weights = [...weightsOf(run), [0, "before training"]], step = chosen(`${key} step`, weights);
  const send = async () => {
    const changes = Object.values(tools).flatMap(Object.entries).map(([name, text]) => [name, edited(`tool ${name}`, text)]);
    const descriptions = Object.fromEntries(changes.filter(([, text]) => text != null));
    const texts = { prompt: edited("prompt", prompt), system: edited("system", system), descriptions };
    return { step, ...(await post("play", { name: run.name, task, step, trust: trusts(run), ...texts })) };
  };
  const reset = () => edits.forEach(([name]) => remember(name, undefined));
  return el("section.group.trial", el("h2", "Try it with other words"),
    el("div.sides",
      el("div.form",
        box("System prompt", "system", system), prompt != null && box("Request", "prompt", prompt),
        Object.entries(tools).map(([tool, parts]) =>
          el("details", { key: tool, open: expected.includes(tool) }, el("summary", tool),
            Object.entries(parts).map(([name, text]) => box(name, `tool ${name}`, text))))),
      el("div",
        el("div.bar", action("button.primary", "Try", trial, send), menu("Checkpoint", weights, step, (to) => remember(`${key} step`, to)),
          el("button", { onclick: reset }, "Undo the edits")),
        busy && el("p.muted", "Loading the model…"), failure(trial),
        result && el("div.card.tried", el("div.muted", `Step ${result.step}`), replyView({ ...result, right: result.correct != null && [] })))));
}
