// Picks an answer, and follows its rounds.

import { data, pause } from "./client.js";
import { $, html, say } from "./dom.js";
import { showTimeline } from "./timeline.js";
import { count, sum } from "./words.js";

const PERIOD_MS = 500;
const STATES = {
  continue: ["Speculating", "good"],
  switch: ["Waiting for a drafter", "idle"],
  self_decode: ["Decoding alone", "warn"],
  unreachable: ["Looking for its verifier", "warn"],
  finish: ["Finished", "good"],
  fail: ["Ended early", "bad"],
};

let followed = null;

function summarise({ rounds }, { state, reason }) {
  const [words, tone] = reason === "cancelled" ? ["Stopped", "idle"] : STATES[state];
  const totals = `${count(sum(rounds, "emitted"), "token")} in ${count(rounds.length, "round")}`;
  const drafts = `${sum(rounds, "accepted")} of ${sum(rounds, "m")} drafts accepted`;
  $("#summary").replaceChildren(
    html("b", { "data-tone": tone }, tone === "bad" && reason ? `${words} (${reason})` : words),
    ` · ${totals}, ${drafts}`,
  );
}

export async function follow(name, choice = 0) {
  // The log does not say which verifier had an earlier epoch, so each epoch's verifier is noted when seen.
  const session = (followed = { name, rounds: [], verifiers: new Map() });
  $("#recent").value = name;
  if (!$("#recent").value) $("#recent").value = "";
  $("#choice").value = choice;
  say($("#summary"), "Loading…");
  showTimeline(session);
  while (followed === session) {
    const query = new URLSearchParams({ choice, from: session.rounds.length + 1 });
    const news = await data(`answers/${encodeURIComponent(name)}/rounds?${query}`).catch((error) => ({
      state: "unreachable",
      rounds: [],
      refusal: error.status < 429 && error.message,
    }));
    if (followed !== session) return;
    if (news.refusal) return say($("#summary"), news.refusal, "bad");
    session.rounds.push(...news.rounds);
    if (news.verifier) session.verifiers.set(news.epoch, news.verifier);
    if (news.choices) {
      $("#choice-label").hidden = news.choices === 1;
      $("#choice").max = news.choices - 1;
    }
    summarise(session, news);
    if (news.rounds.length) showTimeline(session);
    if (session.rounds.length < news.round) continue;
    if (["finish", "fail"].includes(news.state)) return;
    await pause(PERIOD_MS);
  }
}

let listed = null;

export function showRecent(answers) {
  const select = $("#recent");
  if (!followed && answers.length) follow(answers[0].name);
  const names = answers.map(({ name }) => name).join();
  // The list must not change while someone is choosing from it.
  if (names === listed || document.activeElement === select) return;
  listed = names;
  const time = (created) => new Date(1000 * created).toLocaleTimeString();
  select.replaceChildren(
    html("option", { value: "" }, answers.length ? "Recent answers" : "No recent answers"),
    ...answers.map(({ name, created }) => html("option", { value: name }, `${time(created)} ${name}`)),
  );
  select.value = answers.some(({ name }) => name === followed?.name) ? followed.name : "";
}

$("#recent").addEventListener("change", ({ target }) => target.value && follow(target.value));
$("#choice").addEventListener("change", ({ target }) => {
  if (target.reportValidity()) follow(followed.name, target.valueAsNumber || 0);
});
$("#pick").addEventListener("submit", (event) => {
  event.preventDefault();
  const name = $("#answer-id").value.trim();
  if (name) follow(name);
});
say($("#summary"), "Send a prompt, or pick an answer, to see its rounds.");
