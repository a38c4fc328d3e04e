import { showCharts } from "./charts.js";
import { data, hasKey, pause, setKey } from "./client.js";
import { showInstances, showPayoff } from "./cluster.js";
import { $, html, say } from "./dom.js";
import { stop, useModel } from "./prompt.js";
import { showRecent } from "./session.js";

const PERIOD_MS = 1000;
const needsKey = "needsKey" in document.body.dataset;

function askForKey(complaint = "") {
  setKey(null);
  $("main").hidden = $("#sign-out").hidden = true;
  $("#sign-in").hidden = false;
  say($("#link"), "");
  say($("#key-error"), complaint);
  $("#key").focus();
}

function health({ operator, available, routers, instances }) {
  if (!operator) return available ? ["Live", "good"] : ["No verifier is up", "bad"];
  const isUp = ({ state }) => state === "up";
  if (!routers.some(isUp)) return ["No router answers", "bad"];
  if (!instances.filter(isUp).some(({ role }) => role === "verifier")) return ["No verifier is up", "bad"];
  return ["Live", "good"];
}

let chosen = new URLSearchParams(location.search).get("model") ?? "";

function showModels({ model, models }) {
  const select = $("#models");
  say($("#model"), model);
  [$("#model").hidden, select.hidden] = [models.length > 1, models.length === 1];
  if (JSON.stringify([...select.options].map(({ value }) => value)) !== JSON.stringify(models)) {
    select.replaceChildren(...models.map((name) => html("option", { value: name }, name)));
  }
  if (select.value !== model) select.value = model;
}

$("#models").addEventListener("change", ({ target }) => {
  chosen = target.value;
  history.replaceState(null, "", `?${new URLSearchParams({ model: chosen })}`);
  $("main").classList.add("stale");
  $("main").inert = true; // Until the next update, a prompt would go to the model that was shown.
});

function show(cluster) {
  $("#sign-in").hidden = true;
  $("#sign-out").hidden = !hasKey();
  $("main").hidden = false;
  $("main").classList.remove("stale");
  $("main").inert = false;
  showModels(cluster);
  say($("#link"), ...health(cluster));
  useModel(cluster.model, cluster.chat);
  showRecent(cluster.answers);
  $("main").classList.toggle("tenant", !cluster.operator);
  if (!cluster.operator) return;
  showPayoff(cluster);
  showCharts(cluster.history, cluster.history_s);
  showInstances(cluster);
}

let watching = false;

async function watch() {
  if (watching) return;
  for (watching = true; ; await pause(PERIOD_MS)) {
    const model = chosen;
    const query = model && `?${new URLSearchParams({ model })}`;
    const cluster = await data(`cluster${query}`).catch((error) => error);
    if (cluster.status === 401) break;
    if (model !== chosen) continue;
    if (cluster instanceof Error) {
      $("main").classList.add("stale");
      say($("#link"), [403, 404].includes(cluster.status) ? cluster.message : "The front end does not answer. Trying again", "bad");
    } else show(cluster);
  }
  watching = false;
  // Start afresh, or the next key would see what this one had on the page.
  if (!$("main").hidden) signOut();
  else askForKey("The server does not know that key.");
}

function signOut() {
  stop(); // The cancellation needs the key.
  setKey(null);
  location.reload();
}

$("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = $("#key").value.trim();
  $("#key").value = "";
  if (!/^[ -~]+$/.test(key)) return askForKey("A key has only ASCII letters, digits and punctuation.");
  setKey(key);
  watch();
});
$("#sign-out").addEventListener("click", signOut);

if (needsKey && !hasKey()) askForKey();
else watch();
