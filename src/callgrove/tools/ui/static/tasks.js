// The table of held-out tasks: what was expected, what each evaluation replied, and what is wrong.

const TASKS_ON_A_PAGE = 50;
// What each filter is called, and the values that a task has for it.
const TASK_FILTERS = {
  change: ["Change", (task) => [task.change]],
  error: ["Error", (task) => (task.sides.at(-1).error ? ["any error", task.sides.at(-1).error] : ["none"])],
  tool: ["Tool", (task) => [...new Set(task.tools)]],
  category: ["Category", (task) => [task.category]],
};

async function tasksView(run, where) {
  if (!run.evaluated.length) return el("p.muted", "The run has no held-out replies yet.");
  if (where.task && !SNAPSHOT) return taskView(run, where);
  const found = await get("tasks", { name: run.name, step: where.step, version: `${run.version} ${run.evaluated.at(-1)}` });
  const words = (where.search ?? "").toLowerCase().split(/\s+/);
  const searched = found.rows.filter((task) => words.every((word) => textOf(task).includes(word)));
  const passing = (except) => searched.filter((task) =>
    Object.entries(TASK_FILTERS).every(([key, [, values]]) => key === except || !where[key] || values(task).includes(where[key])));
  const tasks = passing(), pages = Math.max(1, Math.ceil(tasks.length / TASKS_ON_A_PAGE));
  const page = Math.min(Math.max(0, Number(where.page) || 0), pages - 1);
  const shown = tasks.slice(page * TASKS_ON_A_PAGE, (page + 1) * TASKS_ON_A_PAGE);
  const oninput = ({ target }) => (amend({ ...place(), search: target.value || null, page: null }), draw());
  const steps = run.evaluated.map((step) => [step, `After step ${step}`]);
  const replies = found.steps.map((step) => (run.scores ? "Reply" : `Step ${step}`));
  return [
    el("div.figures", found.accuracy && figure("Held-out accuracy", found.accuracy, percent), found.reward && figure("Held-out reward", found.reward, number)),
    el("div.bar",
      el("input", { type: "search", placeholder: "Search", "aria-label": "Search", value: where.search ?? "", oninput }),
      Object.keys(TASK_FILTERS).map((key) => filterView(key, passing(key), where)),
      !SNAPSHOT && steps.length > 1 && menu("Evaluation", steps, found.steps.at(-1), (step) => go({ ...where, step })),
      el("span.pager",
        page > 0 && link({ ...where, page: page - 1 }, "← Previous"),
        el("span.muted.count", `${tasks.length} of ${found.rows.length} tasks`),
        pages > 1 && menu("Page", Array.from({ length: pages }, (_, at) => [at, `Page ${at + 1}`]), page, (to) => go({ ...where, page: to })),
        page < pages - 1 && link({ ...where, page: page + 1 }, "Next →"))),
    table(["Task", "Request", "Expected", ...replies], shown.map((task) => taskRow(task, where)), "table.tasks"),
  ];
}

function textOf(task) {
  const replies = task.sides.map((side) => side?.reply.map(([text]) => text).join(""));
  return (task.text ??= [task.id, task.request, task.expected, ...replies].join("\n").toLowerCase());
}

// Each value is counted among the tasks that the other filters leave, and the commonest is first.
function filterView(key, tasks, where) {
  const [label, valuesOf] = TASK_FILTERS[key], counts = new Map(where[key] ? [[where[key], 0]] : []);
  for (const value of tasks.flatMap(valuesOf).filter(Boolean)) counts.set(value, (counts.get(value) ?? 0) + 1);
  const options = [...counts].sort((a, b) => b[1] - a[1]).map(([value, count]) => [value, `${value} (${count})`]);
  const choose = (value) => go({ ...where, [key]: value || null, page: null });
  return options.length > 0 && el("span", { key }, menu(label, [["", `${label}: all`], ...options], where[key] ?? "", choose));
}

function taskRow(task, where) {
  const name = SNAPSHOT ? el("b", task.id) : link({ ...where, task: task.id }, task.id);
  return Object.assign([
    [el("div", name), task.category && el("div.muted", task.category), task.change && badge(task.change)],
    el("div.text", task.request), el("pre", task.expected),
    ...task.sides.map((side) => side && replyView(side)),
  ], { key: task.id });
}

function replyView({ reply, error, reward, right }) {
  const status = error ? (error === "unscored" ? error : "wrong") : right ? "right" : "scored";
  const marked = ([text, mark]) => (mark ? el(`mark.${mark}`, { title: mark }, text) : text);
  return [
    el("div.scores", badge(status, error ?? status), reward != null && el("span.muted", `reward ${number(reward)}`),
      right?.[1] > 1 && el("span.muted", `${right[0]} of ${right[1]} right`)),
    el("pre", reply.map(marked)),
  ];
}

function figure(title, { a, b, difference, interval }, format) {
  const range = interval ? `paired 95%: ${interval.map((end) => signed(end, format)).join(" to ")}` : "too few tasks for an interval";
  return el("div.card", el("div.muted", title), el("div.large", `${format(a)} → ${format(b)}`), el("div.muted", `${signed(difference, format)}, ${range}`));
}
