// The episodes of each group, side by side.

const SHADINGS = { probability: "Probability", loss: "Loss", none: "Plain" };
const LEGENDS = {
  probability: "Darker tokens were less probable. Point at one for its values.",
  loss: "Shaded tokens carry a loss: the update makes green ones likelier and red ones rarer. Prompts and results carry none.",
};

async function episodesView(run, where) {
  const available = { step: run.trained, eval: run.evaluated };
  const kind = where.kind ?? (run.trained.length ? "step" : "eval");
  if (!available[kind]?.length) return el("p.muted", "The run has no such episodes yet.");
  const step = Number(where.step ?? available[kind].at(-1)), page = Number(where.page ?? 0);
  const only = where.only ?? "all", shading = where.shading ?? "probability";
  const found = await get("episodes", { name: run.name, kind, step, only, page });
  const here = { ...where, kind, step }, top = { ...here, page: null };
  const onchange = ({ target }) => go({ ...top, step: target.value || 0 });
  return [
    el("div.bar",
      choices("kind", { step: "Training", eval: "Held out" }, kind, { ...top, step: null }),
      el("span.pager",
        found.previous != null && link({ ...top, step: found.previous }, `← ${found.previous}`),
        el("label", "Step ", el("input", { type: "number", min: 0, value: step, onchange })),
        found.next != null && link({ ...top, step: found.next }, `${found.next} →`)),
      choices("only", { all: "All", failed: "Failed", unscored: "Unscored" }, only, top),
      choices("shading", SHADINGS, shading, here),
      el("span.muted", LEGENDS[shading])),
    found.groups.map((group) => groupView(group, run.name, shading)),
    !found.groups.length && el("p.muted", `Step ${step} has no ${only === "all" ? "" : only} episodes.`),
    el("p.pager",
      page > 0 && link({ ...here, page: page - 1 }, "← Earlier groups"),
      found.more && link({ ...here, page: page + 1 }, "More groups →")),
  ];
}

function groupView(group, name, shading) {
  const calls = Array.isArray(group.answer) && group.answer.length && group.answer.every((one) => one?.name);
  const answer = calls ? group.answer.map(callText).join("\n") : JSON.stringify(group.answer);
  return el("section.group",
    el("h3", `Task ${group.task}`),
    group.shown && shownView(group.shown, name),
    group.answer != null && el("div.message", el("span.role", "expected"), el("code", answer)),
    el("div.episodes", group.episodes.map((episode) => episodeView(episode, name, shading))));
}

function callText(call) {
  const pairs = Object.entries(call.arguments ?? call.accepted ?? {});
  return `${call.name}(${pairs.map(([key, value]) => `${key}=${JSON.stringify(value)}`).join(", ")})`;
}

function shownView({ messages, prompt }, name) {
  const message = ({ role, content, images }) =>
    el("div.message", el("span.role", String(role)),
      el("div.text", String(content ?? "").replaceAll("\ufffc", ""), (images ?? []).map((file) => imageView(name, file))));
  return [
    messages.map(message),
    prompt && el("details", el("summary", "As the model read it"), el("pre", prompt)),
  ];
}

function imageView(name, file) {
  if (SNAPSHOT) return el("span.muted", " [image]");
  const isSound = /\.(wav|flac|ogg|mp3)$/.test(file);
  const image = isSound ? el("audio", { controls: true }) : el("img", { alt: "[image]" });
  request(`image?${query({ name, file })}`).then(async (response) => {
    image.src = URL.createObjectURL(await response.blob());
    image.onload = () => URL.revokeObjectURL(image.src);
  }, () => {});
  return image;
}

function episodeView({ reward, error, ended, guide, turns }, name, shading) {
  const verdict = !reward ? "unscored" : { true: "right", false: "wrong" }[reward.correct] ?? "scored";
  const advantages = turns.flatMap((turn) => turn.advantages ?? []);
  const mean = advantages.reduce((a, b) => a + b, 0) / advantages.length;
  const parts = Object.entries({ ...reward?.parts, ...reward?.by_role });
  return el("article.card",
    el("div.scores", badge(guide ? "guide" : verdict),
      reward && el("span", "reward ", el("b", number(reward.value))),
      advantages.length > 0 && el("span", "advantage ", el("b", signed(mean)))),
    turns.map((turn) => turnView(turn, name, shading)),
    error && el("pre.problem", error),
    ended && el("p.muted", `Ended by: ${ended}`),
    parts.length > 0 && el("p.parts", parts.map(([key, value]) => el("span", `${key} ${number(value)}`))));
}

function turnView(turn, name, shading) {
  const { reply, pieces } = turn;
  const notes = [
    turn.speaker !== "policy" && `By ${turn.speaker}.`,
    turn.given && "Given, and not sampled.",
    turn.finish_reason === "length" && "Cut off.",
    reply.parse_error && `Malformed: ${reply.parse_error}`,
    turn.reward != null && `Step reward ${number(turn.reward)}.`,
  ].filter(Boolean);
  return [
    turn.shown && shownView(turn.shown, name),
    el("pre.reply", pieces && shading !== "none" ? pieces.map((_, at) => tokenView(turn, at, shading)) : reply.text),
    reply.tool_calls.map((call) => el("div.call", el("span.role", "calls"), el("code", callText(call)))),
    notes.length > 0 && el("p.muted", notes.join(" ")),
  ];
}

function tokenView({ pieces, probabilities, advantages }, at, shading) {
  const probability = probabilities[at], advantage = advantages?.[at] ?? advantages?.[0];
  const [hue, strength] = shading === "loss"
    ? [advantage > 0 ? "--good" : "--bad", advantage ? 0.2 + Math.min(0.8, Math.abs(advantage) / 2) : 0]
    : ["--doubt", 1 - (probability ?? 1)];
  const background = `color-mix(in srgb, var(${hue}) ${Math.round(55 * strength)}%, transparent)`;
  const title = `probability ${number(probability)}, ${advantage == null ? "no loss" : `advantage ${signed(advantage)}`}`;
  return el("span.token", { title, style: { background } }, pieces[at]);
}
