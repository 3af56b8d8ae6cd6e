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
  const here = { ...where, kind, step }, top = { ...here, page: null };
  // The newest step is then not swapped for a newer one while it is read.
  if (where.step == null && place().tab === "episodes") amend({ ...place(), kind, step });
  const version = `${run.version} ${Math.min(available[kind].at(-1), step + 1)}`; // Until the next step is there.
  const found = await get("episodes", { name: run.name, kind, step, only, page, version }).catch((error) => ({ error, groups: [] }));
  const onchange = ({ target }) => go({ ...top, step: target.value || 0 });
  const before = found.previous ?? (SNAPSHOT && available[kind].findLast((one) => one < step));
  const after = found.next ?? (SNAPSHOT && available[kind].find((one) => one > step));
  return [
    el("div.bar",
      choices("kind", { step: "Training", eval: "Held out" }, kind, { ...top, step: null }),
      el("span.pager",
        before != null && link({ ...top, step: before }, `← ${before}`),
        el("label", "Step ", el("input", { key: `${kind} ${step}`, type: "number", min: 0, defaultValue: step, onchange })),
        after != null && link({ ...top, step: after }, `${after} →`)),
      choices("only", { all: "All", failed: "Failed", unscored: "Unscored" }, only, top),
      choices("shading", SHADINGS, shading, here),
      el("span.muted", LEGENDS[shading])),
    await Promise.all(found.groups.map((group) => groupView(group, run.name, shading))),
    found.error ? problem(found.error) : !found.groups.length && el("p.muted", `Step ${step} has no ${only === "all" ? "" : only} episodes.`),
    el("p.pager",
      page > 0 && link({ ...here, page: page - 1 }, "← Earlier groups"),
      found.more && link({ ...here, page: page + 1 }, "More groups →")),
  ];
}

async function groupView(group, name, shading) {
  const media = await mediaOf(group, name);
  return el("section.group", { key: group.task },
    el("h3", `Task ${group.task}`),
    group.shown && shownView(group.shown, media),
    group.expected && el("div.message", el("span.role", "expected"), el("code", group.expected)),
    el("div.episodes", group.episodes.map((episode) => episodeView(episode, media, shading))));
}

function callText({ name, arguments: given }) {
  const pairs = Object.entries(given).map(([key, value]) => `${key}=${JSON.stringify(value)}`);
  return `${name}(${typeof given === "string" ? given : pairs.join(", ")})`;
}

function shownView({ messages, prompt }, media) {
  const message = ({ role, content, images, tool_calls: calls }) =>
    el("div.message", el("span.role", String(role)),
      el("div.text", String(content ?? "").replaceAll("\ufffc", ""), (images ?? []).map((file) => mediaView(file, media[file])),
        (calls ?? []).map((call) => el("div.call", el("span.role", "calls"), el("code", callText(call.function))))));
  return [
    messages.map(message),
    prompt && el("details", el("summary", "As the model read it"), el("pre", prompt)),
  ];
}

// An address for each image and sound. They are fetched here, since that may need the token.
async function mediaOf(group, name) {
  const shown = [group.shown, ...group.episodes.flatMap((episode) => episode.turns.map((turn) => turn.shown))];
  const files = new Set(shown.flatMap((one) => one?.messages ?? []).flatMap((message) => message.images ?? []));
  const read = async (response) => URL.createObjectURL(await response.blob());
  const fetched = async (file) => [file, await get("image", { name, file, version: 0 }, read).catch(() => null)];
  return Object.fromEntries(await Promise.all([...files].map(fetched)));
}

function mediaView(file, src) {
  if (!src) return el("span.muted", " [image]");
  return /\.(wav|flac|ogg|mp3)$/.test(file) ? el("audio", { controls: true, src }) : el("img", { alt: "[image]", src });
}

function episodeView({ reward, error, ended, guide, turns }, media, shading) {
  const verdict = !reward ? "unscored" : { true: "right", false: "wrong" }[reward.correct] ?? "scored";
  const advantages = turns.flatMap((turn) => turn.advantages ?? []);
  const mean = advantages.reduce((a, b) => a + b, 0) / advantages.length;
  const parts = Object.entries({ ...reward?.parts, ...reward?.by_role });
  return el("article.card",
    el("div.scores", badge(guide ? "guide" : verdict),
      reward && el("span", "reward ", el("b", number(reward.value))),
      advantages.length > 0 && el("span", "advantage ", el("b", signed(mean)))),
    turns.map((turn) => turnView(turn, media, shading)),
    error && el("pre.problem", error),
    ended && el("p.muted", `Ended by: ${ended}`),
    parts.length > 0 && el("p.parts", parts.map(([key, value]) => el("span", `${key} ${number(value)}`))));
}

function turnView(turn, media, shading) {
  const { reply, pieces } = turn;
  const notes = [
    turn.speaker !== "policy" && `By ${turn.speaker}.`,
    turn.given && "Given, and not sampled.",
    turn.finish_reason === "length" && "Cut off.",
    reply.parse_error && `Malformed: ${reply.parse_error}`,
    turn.reward != null && `Step reward ${number(turn.reward)}.`,
  ].filter(Boolean);
  return [
    turn.shown && shownView(turn.shown, media),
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
