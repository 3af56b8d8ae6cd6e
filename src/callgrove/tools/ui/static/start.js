// The form for a new run. Only a plan that has been shown can be started.

const FIELDS = {
  model: ["Model", "HuggingFaceTB/SmolLM2-135M-Instruct"],
  "data.train": ["Data", "the built-in task"],
  reward: ["Reward", "as the data calls for, or FILE.py:FUNCTION"],
  steps: ["Steps", "as is usual"],
};

function startView() {
  const text = (key) => typed[`new ${key}`] ?? "";
  const fields = Object.fromEntries(Object.keys(FIELDS).map((key) => [key, text(key)]));
  const form = { name: text("name").trim(), fields, more: text("more"), probe: Boolean(typed["new probe"]) };
  const key = `plan ${JSON.stringify(form)}`; // So that an edit hides the plan.
  const { busy, result } = works.get(key) ?? {};
  return [
    el("div.title", el("h1", "New run")),
    el("div.columns",
      el("div.form",
        Object.entries({ name: ["Name", "the date and time"], ...FIELDS }).map(([name, [label, placeholder]]) =>
          el("label", label, field("input", `new ${name}`, { placeholder }))),
        el("label", "More settings, one on each line", field("textarea", "new more", { rows: 5, placeholder: "lora.rank=16\neval.every=10" })),
        el("label.inline", checkbox("new probe"), "Also sample a few tasks, to see that rewards differ"),
        action("button.primary", "Show the plan", key, () => post("plan", form))),
      el("div.plan", busy && el("p.muted", "Reading the model and the data…"), failure(key), result && planView(result, key))),
  ];
}

function planView({ plan, name, text, findings, memory }, key) {
  const start = async () => {
    await post("start", { plan });
    works.delete(key);
    go({ run: name });
  };
  return [
    el("pre.card", text),
    findings.length > 0 && findingsView(findings),
    action("button.primary", memory.fits ? "Start this run" : "Start it anyway", plan, start),
    failure(plan),
  ];
}
