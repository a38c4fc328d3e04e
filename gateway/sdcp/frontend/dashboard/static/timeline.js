// A session's rounds: a column for each, with a mark for every token.

import { $, html, say, svg } from "./dom.js";
import { address, count, figure, reason } from "./words.js";

const [NARROWEST, WIDEST] = [7, 16];
const [HEADROOM, LANE, AXIS] = [32, 22, 18];
const CHARACTER = 6.6; // the approximate width of a label's character
const FLAGS = { failover: "failover", switch: "switch", lost: "drafter lost" };
// Sessions also decode alone by choice, when drafting does not pay, and that is no event.
const LOSSES = ["no_drafter", "drafters_failed"];

// Each kind of token has a shape of its own, drawn in the square of side s at x, y.
const square = (x, y, s) => `M${x},${y}h${s}v${s}h${-s}z`;
const SHAPES = {
  accepted: square,
  corrected: (x, y, s) => `M${x + s / 2},${y - 1}l${s / 2 + 1},${s / 2 + 1}L${x + s / 2},${y + s + 1}L${x - 1},${y + s / 2}z`,
  added: (x, y, s) => `M${x + s / 2},${y}L${x + s},${y + s}H${x}z`,
  rejected: (x, y, s) => square(x + 0.5, y + 0.5, s - 1),
  self_decoded: (x, y, s) => `M${x},${y + s / 2}a${s / 2},${s / 2} 0 0 0 ${s},0a${s / 2},${s / 2} 0 0 0 ${-s},0`,
};

const view = $("#timeline");
let session = { rounds: [] };
let selected = null;
let column = WIDEST;

/** List a round's marks from the bottom: the committed tokens, and then the rejected drafts. */
function marks({ m, accepted, emitted }) {
  const own = m === 0 ? "self_decoded" : accepted < m ? "corrected" : "added";
  return [
    ...Array(accepted).fill("accepted"),
    ...Array(emitted - accepted).fill(own),
    ...Array(m - accepted).fill("rejected"),
  ];
}

const source = (round) => (round.drafter ? address(round.drafter) : "the model's head");

function describe(index) {
  const round = session.rounds[index];
  const own = marks(round)[round.accepted];
  const what = round.m
    ? `${source(round)} drafted ${round.m}, ${round.accepted} accepted` +
      (round.emitted > round.accepted ? `, 1 ${own}` : "")
    : `self-decoded${round.alone ? ` (${reason(round.alone).label})` : ""}`;
  return `Round ${index + 1}: ${what}${round.us == null ? "" : `, in ${figure(round.us / 1000)} ms`}.`;
}

function verifierOf(epoch) {
  const uri = session.verifiers.get(epoch);
  return uri ? `${address(uri)}, epoch ${epoch}` : `epoch ${epoch}`;
}

/** Only an operator gets a drafter's address. Others get the words "a drafter". */
const titled = (drafter) => (address(drafter) === drafter ? drafter : `drafter ${address(drafter)}`);

function events() {
  const found = [];
  let [epoch, drafter, isLost] = [1, null, false];
  session.rounds.forEach((round, index) => {
    if (round.epoch !== epoch) {
      found.push({ index, kind: "failover", text: `failover to ${verifierOf(round.epoch)}` });
    }
    if (drafter && round.drafter && round.drafter !== drafter) {
      const text = `drafter switch from ${address(drafter)} to ${address(round.drafter)}`;
      found.push({ index, kind: "switch", text });
    } else if (isLost && round.drafter) {
      found.push({ index, kind: "switch", text: `${titled(drafter)} is back` });
    }
    if (drafter && !isLost && LOSSES.includes(round.alone)) {
      found.push({ index, kind: "lost", text: `${titled(drafter)} lost, and the target goes on alone` });
      isLost = true;
    }
    [epoch, drafter, isLost] = [round.epoch, round.drafter ?? drafter, isLost && !round.drafter];
  });
  return found;
}

/** Draw a box for each run of rounds to which `label` gives the same text and style. */
function lane(top, label) {
  const runs = [];
  session.rounds.forEach((round, index) => {
    const [text, style] = label(round);
    if (runs.at(-1)?.text === text) runs.at(-1).length += 1;
    else runs.push({ text, style, index, length: 1 });
  });
  return runs.map(({ text, style, index, length }) => {
    const [x, width] = [index * column + 1, length * column - 2];
    return svg(
      "g",
      { class: `lane ${style}` },
      svg("title", {}, text),
      svg("rect", { x, y: top + 2, width, height: LANE - 4, rx: 3 }),
      text.length * CHARACTER + 8 < width ? svg("text", { x: x + 6, y: top + 15 }, text) : "",
    );
  });
}

function flag({ index, kind }, bottom, width) {
  const [x, top] = [index * column, kind === "failover" ? 2 : 16];
  const flipped = x > width - 100;
  const place = { x: x + (flipped ? -5 : 5), y: top + 10, "text-anchor": flipped ? "end" : "start" };
  return svg(
    "g",
    { class: kind },
    svg("line", { x1: x, x2: x, y1: top, y2: bottom }),
    svg("text", place, FLAGS[kind]),
  );
}

function draw() {
  const { rounds } = session;
  $("#plot").hidden = !rounds.length;
  const happened = events();
  $("#events").replaceChildren(
    ...happened.map(({ index, text }) => html("li", {}, html("b", {}, `Round ${index + 1}: `), text)),
  );
  if (!rounds.length) return say($("#round"), "");

  const atEnd = view.scrollWidth - view.scrollLeft - view.clientWidth < WIDEST;
  column = Math.max(NARROWEST, Math.min(WIDEST, Math.floor(view.clientWidth / rounds.length)));
  const width = Math.max(view.clientWidth - 1, rounds.length * column);
  const floor = HEADROOM + column * rounds.reduce((most, { m }) => Math.max(most, m + 1), 5);
  const bottom = floor + 2 * LANE;

  const paths = Object.fromEntries(Object.keys(SHAPES).map((kind) => [kind, ""]));
  rounds.forEach((round, index) =>
    marks(round).forEach((kind, place) => {
      paths[kind] += SHAPES[kind](index * column + 1, floor - (place + 1) * column, column - 2);
    }),
  );
  const ticks = [];
  for (let number = 10; (number + 1) * column < width && number <= rounds.length; number += 10) {
    ticks.push(svg("text", { x: (number - 0.5) * column, y: bottom + 13, "text-anchor": "middle" }, number));
  }
  const alone = (round) => (round.alone ? `alone: ${reason(round.alone).label}` : "alone");
  view.replaceChildren(
    svg(
      "svg",
      { width, height: bottom + AXIS, "aria-hidden": true },
      svg("rect", { class: "cursor", y: HEADROOM - 2, height: floor - HEADROOM + 2, rx: 2 }),
      ...Object.entries(paths).map(([kind, d]) => svg("path", { class: kind, d })),
      ...lane(floor, (round) => (round.m ? [source(round), ""] : [alone(round), "alone"])),
      ...lane(floor + LANE, (round) => [verifierOf(round.epoch), "epoch"]),
      ...ticks,
      ...happened.map((event) => flag(event, event.kind === "failover" ? bottom : floor + LANE, width)),
    ),
  );
  if (atEnd && selected === null) view.scrollLeft = width;
  showSelection();
}

function showSelection() {
  const index = selected ?? session.rounds.length - 1;
  const cursor = view.querySelector(".cursor");
  cursor.setAttribute("x", index * column);
  cursor.setAttribute("width", selected === null ? 0 : column);
  view.ariaValueMax = session.rounds.length;
  view.ariaValueNow = index + 1;
  view.ariaValueText = describe(index);
  const hint = `Point at or tap one of the ${count(session.rounds.length, "round")}, or use the arrow keys.`;
  say($("#round"), selected === null ? hint : describe(index));
}

function select(index) {
  selected = Math.max(0, Math.min(session.rounds.length - 1, index));
  showSelection();
}

export function showTimeline(shown) {
  if (shown !== session) selected = null;
  session = shown;
  draw();
}

function selectUnder({ clientX }) {
  select(Math.floor((clientX - view.firstChild.getBoundingClientRect().left) / column));
}

view.addEventListener("pointermove", selectUnder);
view.addEventListener("pointerdown", selectUnder);
view.addEventListener("pointerleave", ({ pointerType }) => {
  // On a touch screen, every tap ends with the pointer leaving.
  if (pointerType === "touch" || document.activeElement === view) return;
  selected = null;
  showSelection();
});
view.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[event.key];
  if (!step || event.altKey) return;
  event.preventDefault();
  select((selected ?? session.rounds.length - 1) + step);
  view.scrollLeft = selected * column - view.clientWidth / 2;
});
addEventListener("resize", draw);

$("#round-legend").append(
  ...Object.entries(SHAPES).map(([kind, shape]) =>
    html(
      "span",
      {},
      svg("svg", { width: 12, height: 12, "aria-hidden": true }, svg("path", { class: kind, d: shape(1, 1, 10) })),
      kind === "rejected" ? "drafted, rejected" : kind.replace("_", "-"),
    ),
  ),
);
