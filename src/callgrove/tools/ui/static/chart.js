// A line chart. A point is [step, mean, least, most], and a band shows what a mean stands for.

const WIDTH = 380, HEIGHT = 190, LEFT = 46, BOTTOM = 22, EDGE = 10;
const colour = (index) => `var(--line-${index % 6})`;
let pointed = null; // The chart and the step under the pointer.
const HEADLINES = {
  "reward/mean": "Reward",
  "eval/accuracy": "Held-out accuracy",
  "eval/reward": "Held-out reward",
  "reward/correct": "Correct in training",
  "eval/loss": "Held-out loss",
  "replies/surprise": "Entropy of replies",
  "groups/no_signal": "Groups with no signal",
  "replies/tokens": "Tokens in a reply",
  "replies/truncated": "Replies cut off",
  loss: "Loss",
  accuracy: "Pairs ranked right",
  kl: "KL from the start",
  grad_norm: "Gradient norm",
  "time/step": "Seconds in a step",
};

function ticks(low, high, least = 0) {
  const rough = Math.max((high - low) / 4, least), power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap), count = Math.floor(high / gap) - first + 1;
  return Array.from({ length: Math.min(count, 12) }, (_, index) => (first + index) * gap);
}

function chart(key, lines) {
  const points = lines.flatMap((line) => line.points);
  const last = Math.max(1, ...points.map((point) => point[0]));
  let low = Math.min(...points.map((point) => point[2])), high = Math.max(...points.map((point) => point[3]));
  const margin = (high - low) * 0.06 || Math.abs(high) * 0.1 || 1;
  [low, high] = [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
  const x = (step) => LEFT + (step / last) * (WIDTH - LEFT - EDGE);
  const y = (value) => EDGE + ((high - value) / (high - low)) * (HEIGHT - BOTTOM - EDGE);
  const path = (own, column) => own.map((point) => `${x(point[0]).toFixed(1)},${y(point[column]).toFixed(1)}`);

  const axes = [
    ticks(low, high).map((value) => [
      svg("line", { class: "grid", x1: LEFT, x2: WIDTH - EDGE, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, number(value)),
    ]),
    ticks(0, last, 1).map((step) =>
      svg("text", { x: Math.min(x(step), WIDTH - 18), y: HEIGHT - 5, "text-anchor": "middle" }, String(step))),
  ];
  const curves = lines.map(({ points: own, index }) =>
    svg("g", { style: { color: colour(index) } },
      svg("polygon", { class: "band", points: [...path(own, 2), ...path(own, 3).reverse()].join(" ") }),
      svg("polyline", { class: "line", points: path(own, 1).join(" ") }),
      own.length < 13 && own.map((point) => svg("circle", { cx: x(point[0]), cy: y(point[1]), r: 3 }))));

  const nearest = (own, step) => own.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a));
  const at = pointed?.key === key ? nearest(points, pointed.step)[0] : null;
  const reading = el("span.reading", at != null && `step ${at}`,
    lines.map(({ points: own, index }) => el("b", { style: { color: colour(index) } }, number(nearest(own, at ?? last)[1]))));
  const cursor = at != null && svg("line", { class: "cursor", x1: x(at), x2: x(at), y1: EDGE, y2: HEIGHT - BOTTOM });
  const point = (figure, to) => ((pointed = to), patch(figure, chart(key, lines).children));
  const onpointermove = ({ clientX, currentTarget }) => {
    const box = currentTarget.getBoundingClientRect();
    point(currentTarget.parentNode, { key, step: (((clientX - box.left) / box.width) * WIDTH - LEFT) / (WIDTH - LEFT - EDGE) * last });
  };
  const onpointerleave = ({ currentTarget }) => point(currentTarget.parentNode, null);
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": key, onpointermove, onpointerleave };
  const title = el("span", { title: key }, Object.hasOwn(HEADLINES, key) ? HEADLINES[key] : key);
  return el("figure.card", { key }, el("figcaption", title, reading), svg("svg", frame, axes, curves, cursor));
}

function charts(runs, where) {
  const known = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))];
  const keys = where.metrics === "all" ? known : Object.keys(HEADLINES).filter((key) => known.includes(key));
  const linesOf = (key) => runs.map((run, index) => ({ index, points: run.curves[key] })).filter((line) => line.points);
  return [
    el("div.bar", choices("metrics", { main: "Main", all: `All ${known.length}` }, where.metrics ?? "main", where)),
    known.length ? el("div.charts", keys.map((key) => chart(key, linesOf(key)))) : el("p.muted", "Nothing is logged yet."),
  ];
}
