// The page's state, from which everything is drawn, and shared helpers.
// Controls change the state, and never each other.

const data = JSON.parse(document.getElementById("data").textContent);
const isSweep = data.runs.length > 1;
const PALETTE_SIZE = 8;
// The state refers to things by name, not by position, since a rewritten page may have more charts.
const pageIdentity = JSON.stringify([...data.runs].sort());

const state = {
  chosen: data.runs.slice(0, PALETTE_SIZE), // The selected runs. A name's position sets its color, and null is a free color.
  filter: "",
  sort: null, // { column, direction }
  hiddenKeys: [],
  zoom: {}, // by chart title: { axis, x, y }, with ranges in the data's own units
  unclipped: [], // the titles of the charts that show their outliers too
  selectedPoints: {}, // by chart title: { name, x, y }
  answerFilters: {}, // by the id of a run's answers: { result, group }, with the group by its name
  smoothing: 0,
  log: false,
  axis: "steps",
  dark: null, // null follows the system
  galleryPlaces: {}, // by gallery id: the selected step, or null for the latest
  open: {}, // by the id of a <details> element
  // Back and reload restore the state, unless the page has been rewritten with other runs.
  ...(history.state?.pageIdentity === pageIdentity ? history.state.state : {}),
};

// Applies changes to the state and saves it in the browser's history, without redrawing.
function saveState(changes) {
  Object.assign(state, changes);
  try {
    history.replaceState({ pageIdentity, state }, "");
  } catch {
    // Safari rate-limits replaceState, and a sandboxed frame forbids it.
  }
}

// Applies changes to the state and redraws the page.
function update(changes) {
  saveState(changes);
  render();
}

// On an event of any matching element, updates the state with what `changes(element, index)` returns.
function on(selector, event, changes) {
  all(selector).forEach((element, index) => element.addEventListener(event, () => update(changes(element, index))));
}

const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const toggleItem = (list, item) => (list.includes(item) ? list.filter((other) => other !== item) : [...list, item]);
const formatInteger = (number) => number.toLocaleString("en");
const minOf = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const maxOf = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

const darkSystem = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => state.dark ?? darkSystem.matches;
const isShown = (run) => state.chosen.includes(data.runs[run]);

// Returns the state change that selects these runs. A run that stays selected keeps its palette
// color, and the others take the first free ones.
function selectRuns(names) {
  const kept = state.chosen.slice(0, PALETTE_SIZE).map((name) => (names.includes(name) ? name : null));
  const unassigned = [...new Set([...state.chosen, ...names])].filter((name) => names.includes(name) && !kept.includes(name));
  return { chosen: [...kept.map((name) => name ?? unassigned.shift() ?? null), ...unassigned] };
}
