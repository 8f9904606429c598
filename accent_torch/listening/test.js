"use strict";
const settings = JSON.parse(document.getElementById("settings").textContent);
const [welcome, trial, finished, problem] = ["welcome", "trial", "finished", "problem"].map((id) =>
  document.getElementById(id),
);
const audio = trial.querySelector("audio");
const storeName = "listening-test-" + settings.id;
let sitting = null;
let plays = 0;

// Each listener has an entry of their own, so that nobody's answers replace another's.
function recall(name) {
  try {
    return JSON.parse(localStorage.getItem(storeName + name));
  } catch {
    return null;
  }
}

function remember() {
  try {
    if (sitting) localStorage.setItem(storeName + ":" + sitting.listener, JSON.stringify(sitting));
    localStorage.setItem(storeName, JSON.stringify(sitting && sitting.listener));
  } catch {
    problem.textContent = "This browser cannot keep your answers. Save them before you close or reload the page.";
  }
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
  const current = !sitting ? welcome : done < sitting.order.length ? trial : finished;
  for (const screen of [welcome, trial, finished]) screen.hidden = screen !== current;
  welcome.reset();
  trial.reset();
  audio.pause();
  if (current === trial) {
    document.getElementById("count").textContent = `${sitting.listener}: ${done + 1} of ${sitting.order.length}`;
    trial.querySelector("progress").value = done;
    plays = 0;
    audio.src = `audio/${sitting.order[done]}.wav`;
    play();
  }
  current.querySelector("input, .save").focus();
}

// Text that a spreadsheet would run as a formula gets a leading apostrophe.
function cell(value) {
  return '"' + String(value).replace(/^(?='*\s*[=+\-@])/, "'").replaceAll('"', '""') + '"';
}

function save() {
  const rows = sitting.answers.map((answer, index) => [
    sitting.listener, sitting.language, sitting.order[index], index + 1,
    answer.accent, answer.strength, answer.plays, answer.seconds,
  ]);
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
  sitting = recall(":" + listener) || fresh;
  remember();
  show();
});

trial.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!plays) {
    if (!audio.error) problem.textContent = "Listen first: press P, or click Play.";
    return;
  }
  problem.textContent = "";
  const kept = recall(":" + sitting.listener);
  if (kept && kept.answers.length > sitting.answers.length) {
    sitting = kept; // the test has gone on in another tab
  } else {
    sitting.answers.push({
      accent: settings.accents[trial.elements.accent.value - 1],
      strength: trial.elements.strength.value,
      plays,
      seconds: Math.round((Date.now() - sitting.started) / 1000),
    });
    remember();
  }
  show();
});

document.addEventListener("keydown", (event) => {
  if (trial.hidden || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  const groups = [...trial.querySelectorAll("fieldset")];
  const group = document.activeElement.closest("fieldset") || groups[trial.elements.accent.value ? 1 : 0];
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

audio.addEventListener("error", () => {
  problem.textContent = "The sound cannot be loaded. Unpack the whole folder, with its audio folder, and open it again.";
});
document.getElementById("play").addEventListener("click", play);
for (const button of document.querySelectorAll(".save")) button.addEventListener("click", save);
document.getElementById("another").addEventListener("click", () => {
  sitting = null;
  remember();
  show();
});

const last = recall("");
sitting = last === null ? null : recall(":" + last);
show();
