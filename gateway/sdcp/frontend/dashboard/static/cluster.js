// The panel that says whether speculation pays, and the table of instances.

import { $, html, say, svg } from "./dom.js";
import { address, count, figure, percent, reason } from "./words.js";

const STILL_CURRENT_S = 5;
const STATES = {
  up: ["up", "good"],
  silent: ["no answer", "bad"],
  gone: ["gone", "bad"],
  unknown: ["unknown", "idle"],
};

function verdict(payoff) {
  const why = reason(payoff.reason);
  const times = `${payoff.speedup?.toFixed(payoff.speedup < 1.1 ? 2 : 1)}×`;
  switch (payoff.state) {
    case "pays":
      return [`Yes, about ${times}`, "good", "Sessions with a drafter decode that much faster than the target would alone."];
    case "may_pay":
      return [`Likely, up to ${times}`, "good", "The target has not been timed alone. A prompt with Speculate off will do that."];
    case "even":
      return [`About even, ${times}`, "idle", "Sessions with a drafter decode about as fast as the target would alone."];
    case "loses":
      return [`No, ${times}`, "bad", why.explanation];
    case "off":
      return [`Off: ${why.label}`, "warn", why.explanation];
    default:
      return ["Idle", "idle", "There are no rounds to judge yet. Send a prompt."];
  }
}

/** The text to show when the last judgement of speculation is not about the present work. */
function withoutVerdict(payoff, work) {
  if (work === "interrupted") return ["Interrupted", "warn", "A verifier was lost. Its answers go on once another takes them over."];
  if (payoff.state !== "idle" && payoff.ago_s <= STILL_CURRENT_S) return null;
  if (work === "running") return ["Measuring", "idle", "An answer is under way. The verdict follows its next drafted rounds."];
  if (payoff.state === "idle") return null;
  return ["Idle", "idle", `The last work was ${payoff.ago_s} s ago. Its verdict: ${verdict(payoff)[0]}.`];
}

export function showPayoff({ payoff, work }) {
  const [headline, tone, explanation] = withoutVerdict(payoff, work) ?? verdict(payoff);
  say($("#verdict"), headline, tone);
  say($("#why"), explanation);
  const figures = payoff.speedup
    ? [
        ["A round gives", `${figure(payoff.round_tokens)} tokens`],
        ["and takes", `${figure(payoff.round_ms)} ms`],
        ["A token alone", `${figure(payoff.plain_ms)} ms`],
      ]
    : [];
  $("#figures").replaceChildren(
    ...figures.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );
}

function work({ sessions, tokens_per_s, accept_milli, queue }) {
  const parts = [
    sessions != null && count(sessions, "session"),
    tokens_per_s > 0 && `${figure(tokens_per_s)} tokens/s`,
    accept_milli != null && `${percent(accept_milli / 1000)} accepted`,
    queue > 0 && `${queue} queued`,
  ];
  return parts.filter(Boolean).join(", ");
}

function row(instance) {
  const [state, tone] = STATES[instance.state];
  const load = `${instance.load}%`;
  const meter = () =>
    svg("svg", { class: "meter", "aria-hidden": true }, svg("rect", { width: load, height: "100%" }));
  return html(
    "tr",
    {},
    html("td", {}, instance.role),
    html("td", {}, address(instance.uri), ...(instance.model ? [html("div", { class: "quiet" }, instance.model)] : [])),
    html("td", { "data-tone": tone }, state),
    html("td", {}, ...(instance.load == null ? [] : [meter(), load])),
    html("td", {}, work(instance)),
  );
}

export function showInstances({ instances, routers }) {
  const all = [
    ...instances.filter(({ role }) => role === "verifier"),
    ...instances.filter(({ role }) => role === "drafter"),
    ...routers.map((router) => ({ role: "router", ...router })),
  ];
  $("#instances tbody").replaceChildren(...all.map(row));
}
