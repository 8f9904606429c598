"use strict";
const settings = JSON.parse(document.getElementById("settings").textContent);
const byId = (id) => document.getElementById(id);
const [welcome, known, trial, finished] = ["welcome", "known", "trial", "finished"].map(byId);
const [problem, skip] = ["problem", "skip"].map(byId);
const audio = trial.querySelector("audio");
const storeName = "listening-test-" + settings.id;
let sitting = null;
let earlier = null; // a sitting under the name that has just been entered
let plays = 0;
let heard = false;

// What makes two names the same. answers.py has the same rule.
function entryOf(listener) {
  const name = listener.trim().replace(/\s+/g, " ").normalize("NFC").toLowerCase().toUpperCase();
  return ":" + (/^[0-9]+([.,][0-9]+)?$/.test(name) ? Number(name.replace(",", ".")) : name);
}

// Each listener has an entry of their own, so that nobody's answers replace another's.
function recall(entry) {
  try {
    return JSON.parse(localStorage.getItem(storeName + entry));
  } catch {
    return null;
  }
}

function remember() {
  try {
    history.replaceState(sitting, ""); // Chromium now and then gives a local page an empty storage for one load
    if (sitting) localStorage.setItem(storeName + entryOf(sitting.listener), JSON.stringify(sitting));
    localStorage.setItem(storeName, JSON.stringify(sitting && sitting.listener));
  } catch {
    problem.textContent = "This browser cannot keep your answers. Save them before you close or reload the page.";
  }
}

function begin(chosen) {
  [sitting, earlier, problem.textContent] = [chosen, null, ""];
  remember();
  show();
}

function shuffled(items) {
  const keyed = items.map((item) => [Math.random(), item]);
  return keyed.sort((a, b) => a[0] - b[0]).map((pair) => pair[1]);
}

function play() {
  audio.currentTime = 0;
  // After a reload the browser plays nothing until a key is pressed.
  audio.play().then(() => plays++, () => {});
}

function show() {
  const done = sitting ? sitting.answers.length : 0;
  const current = earlier ? known : !sitting ? welcome : done < sitting.order.length ? trial : finished;
  for (const screen of [welcome, known, trial, finished]) screen.hidden = screen !== current;
  welcome.reset();
  trial.reset();
  audio.pause();
  if (current === trial) {
    document.getElementById("count").textContent = `${sitting.listener}: ${done + 1} of ${sitting.order.length}`;
    trial.querySelector("progress").value = done;
    [plays, heard, skip.hidden] = [0, false, true];
    audio.src = `audio/${sitting.order[done]}.wav`;
    play();
  }
  current.querySelector("input, .save, #rename").focus();
}

// Text that a spreadsheet would run as a formula gets a leading apostrophe.
function cell(value) {
  return '"' + String(value).replace(/^(?='*\s*[=+\-@])/, "'").replaceAll('"', '""') + '"';
}

function save() {
  const rows = sitting.answers.flatMap((answer, index) => answer ? [[
    sitting.listener, sitting.language, sitting.order[index], index + 1,
    answer.accent, answer.strength, answer.plays, answer.seconds,
  ]] : []);
  const header = "listener,language,segment,position,accent,strength,plays,seconds_into_test";
  // The byte-order mark makes Excel read it as UTF-8.
  const text = "\ufeff" + [header, ...rows.map((row) => row.map(cell).join(",")), ""].join("\r\n");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = `answers-${sitting.listener.replace(/[^\p{L}\p{N}-]+/gu, "_")}.csv`;
  link.click();
}

welcome.addEventListener("submit", (event) => {
  event.preventDefault();
  const [listener, language] = ["listener", "language"].map((name) => welcome.elements[name].value.trim());
  const fresh = { listener, language, order: shuffled(settings.segments), answers: [], started: Date.now() };
  earlier = recall(entryOf(listener));
  if (!earlier || !earlier.answers.length) return begin(fresh);
  byId("question").textContent =
    `Someone has already given ${earlier.answers.length} answers here as "${earlier.listener}", ` +
    `with the first language "${earlier.language}". Is that you?`;
  show();
});

// A segment that is skipped has the answer null.
function goOn(answer) {
  const kept = recall(entryOf(sitting.listener));
  if (kept && kept.answers.length > sitting.answers.length) return begin(kept); // it has gone on in another tab
  sitting.answers.push(answer);
  begin(sitting);
}

trial.addEventListener("submit", (event) => {
  event.preventDefault();
  if (heard) {
    goOn({
      accent: settings.accents[trial.elements.accent.value - 1],
      strength: trial.elements.strength.value,
      plays,
      seconds: Math.round((Date.now() - sitting.started) / 1000),
    });
  } else if (!audio.error) {
    problem.textContent = audio.paused ? "Listen first: press P, or click Play." : "Listen to the end first.";
  }
});

document.addEventListener("keydown", (event) => {
  if (trial.hidden || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  const groups = [...trial.querySelectorAll("fieldset")];
  const open = groups.find((one) => !one.querySelector(":checked"));
  const group = open || document.activeElement.closest("fieldset") || groups[1];
  const choice = /^[1-9]$/.test(event.key) && group.querySelectorAll("input")[event.key - 1];
  if (event.key.toLowerCase() === "p") {
    play();
  } else if (choice) {
    choice.checked = true;
    (group === groups[0] ? groups[1].querySelector(":checked") || groups[1].querySelector("input") : choice).focus();
  } else if (event.key === "Enter" && !document.activeElement.matches("button")) {
    trial.requestSubmit();
  } else {
    return;
  }
  event.preventDefault();
});

audio.addEventListener("ended", () => {
  heard = true;
  if (problem.textContent.startsWith("Listen")) problem.textContent = "";
});
audio.addEventListener("error", () => {
  problem.textContent = "This sound cannot be loaded. Unpack the whole folder and open it again, or skip this one.";
  skip.hidden = false;
});
byId("play").addEventListener("click", play);
skip.addEventListener("click", () => goOn(null));
byId("resume").addEventListener("click", () => begin(earlier));
for (const button of document.querySelectorAll(".save")) button.addEventListener("click", save);
for (const button of document.querySelectorAll(".another, #rename")) button.addEventListener("click", () => begin(null));

const last = recall("");
const own = history.state;
const kept = own ? recall(entryOf(own.listener)) : last === null ? null : recall(entryOf(last));
sitting = own && !(kept && kept.answers.length > own.answers.length) ? own : kept;
if (sitting) remember();
show();
