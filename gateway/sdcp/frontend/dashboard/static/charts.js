// The charts of throughput and acceptance over time.

import { $, say, svg } from "./dom.js";
import { figure, percent, sum } from "./words.js";

const MARGIN = { left: 38, right: 4, top: 14, bottom: 18 };
// A second holds only a few rounds, so each value is a mean over this many seconds.
const SMOOTHING_S = 3;

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

/** Return the ratio of two counts at each point, or NaN where there is none. */
function ratios(history, above, below) {
  return history.map(({ ago_s }) => {
    const near = history.filter((point) => point.ago_s >= ago_s && point.ago_s < ago_s + SMOOTHING_S);
    return sum(near, above) / sum(near, below);
  });
}

function draw(card, history, span, values, top, format) {
  const chart = card.querySelector("svg");
  const { width, height } = chart.getBoundingClientRect();
  const [left, right, floor] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const x = (ago) => right - (right - left) * Math.min(1, ago / span);
  const y = (value) => floor - ((floor - MARGIN.top) * value) / top;
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);

  const axes = [0, top / 2, top].flatMap((value) => [
    svg("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
    label(value ? format(value).replace(/\.0$/, "") : "0", left - 6, y(value) + 4, "end"),
  ]);
  axes.push(
    label(`${span} s ago`, left, height - 3, "start"),
    label(`${span / 2} s`, x(span / 2), height - 3, "middle"),
    label("now", right, height - 3, "end"),
  );

  const runs = [];
  history.forEach(({ ago_s, seconds }, i) => {
    if (!Number.isFinite(values[i])) return;
    if (!Number.isFinite(values[i - 1])) runs.push([]);
    // A long interval, in which nobody watched, is drawn flat at its mean.
    if (!runs.at(-1).length || seconds > SMOOTHING_S) runs.at(-1).push([x(ago_s + seconds), y(values[i])]);
    runs.at(-1).push([x(ago_s), y(values[i])]);
  });
  const curves = runs.flatMap((run) => [
    svg("path", { class: "area", d: `M${run[0][0]},${floor}L${run.join("L")}V${floor}z` }),
    svg("path", { class: "line", d: `M${run.join("L")}` }),
  ]);

  const failovers = history.filter((point) => point.takeovers).map((point) => x(point.ago_s));
  const marks = failovers.map((at, i) =>
    svg(
      "g",
      { class: "failover" },
      svg("line", { x1: at, x2: at, y1: 2, y2: floor }),
      at - (failovers[i - 1] ?? 0) > 64 ? label("failover", at - 4, 10, "end") : "",
    ),
  );
  chart.replaceChildren(...axes, ...curves, ...marks);

  const known = values.filter(Number.isFinite);
  const range = known.length ? `from ${format(Math.min(...known))} to ${format(Math.max(...known))}` : "no data";
  chart.setAttribute("aria-label", `The last ${span} seconds: ${range}`);
  say(card.querySelector(".reading b"), Number.isFinite(values.at(-1)) ? format(values.at(-1)) : "–");
}

export function showCharts(history, longest) {
  const span = [longest / 4, longest / 2].find((s) => s >= (history[0]?.ago_s ?? 0)) ?? longest;
  const rates = ratios(history, "tokens", "seconds");
  draw($("#throughput"), history, span, rates, roundUp(Math.max(10, ...rates)), figure);
  draw($("#acceptance"), history, span, ratios(history, "accepted", "proposed"), 1, percent);
}
