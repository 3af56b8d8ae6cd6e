// Draw the view that the address names, and keep it fresh.

const REFRESH_MS = 3000;
const shown = {}; // So that a new view begins at its top, and a task leads back to its row.
let drawn = 0;

async function draw() {
  const turn = ++drawn, where = place();
  if (where.token) {
    localStorage.token = where.token;
    history.replaceState(null, "", location.pathname);
  }
  if (SNAPSHOT) where.run = SNAPSHOT.run.name;
  const view = where.run ? runView : where.compare ? compareView : where.new ? startView : runsView;
  const nodes = await Promise.resolve(where).then(view).catch(problem);
  if (turn !== drawn) return;
  const list = [view.name, where.run, where.tab, where.page].join(" ");
  if (!shown.task) shown.top = scrollY;
  patch(document.querySelector("main"), el("div", { key: `${view.name} ${where.run}` }, nodes));
  if (list !== shown.list) shown.top = 0;
  if (list !== shown.list || where.task !== shown.task) scrollTo(0, where.task ? 0 : shown.top);
  Object.assign(shown, { list, task: where.task });
  document.body.ariaBusy = false;
  document.title = where.run ? `${where.run} · callgrove` : "callgrove";
}

async function keepFresh() {
  if (!document.hidden) await refresh();
  setTimeout(keepFresh, REFRESH_MS);
}

patch(document.querySelector("header"), [el("b", "callgrove"), !SNAPSHOT && [link({}, "Runs"), link({ new: 1 }, "New run")]]);
addEventListener("hashchange", () => ((document.body.ariaBusy = true), refresh()));
draw().then(() => SNAPSHOT || setTimeout(keepFresh, REFRESH_MS));
