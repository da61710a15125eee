// The one state from which everything is drawn. Controls change it, and never each other.

const data = JSON.parse(document.getElementById("data").textContent);
const isSweep = data.runs.length > 1;
const PALETTE = 8;
// Nothing is kept by its place, since a page that is written anew may have more charts.
const pageIdentity = JSON.stringify([...data.runs].sort());

const state = {
  chosen: data.runs.slice(0, PALETTE), // Each name's place is its colour. A null keeps one free.
  filter: "",
  sort: null, // { column, direction }
  hiddenKeys: [],
  zoom: {}, // by chart title: { axis, x, y }, with ranges in the data's own units
  unclipped: [], // the titles of the charts that show their outliers too
  smoothing: 0,
  log: false,
  axis: "steps",
  dark: null, // null follows the system
  galleryPlaces: {},
  open: {}, // by the id of a folding part
  // Back and reload bring it back, unless the page has been written anew with other runs.
  ...(history.state?.pageIdentity === pageIdentity ? history.state.state : {}),
};

function remember(changes) {
  Object.assign(state, changes);
  try {
    history.replaceState({ pageIdentity, state }, "");
  } catch {
    // Safari limits how often, and a sandboxed frame forbids it.
  }
}

function update(changes) {
  remember(changes);
  render();
}

function on(selector, event, changes) {
  all(selector).forEach((element, index) => element.addEventListener(event, () => update(changes(element, index))));
}

const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const toggled = (list, item) => (list.includes(item) ? list.filter((each) => each !== item) : [...list, item]);
const grouped = (number) => number.toLocaleString("en");
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

const darkSystem = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => state.dark ?? darkSystem.matches;
const isShown = (run) => state.chosen.includes(data.runs[run]);

const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Past the palette, the golden angle keeps neighbours apart and never repeats.
function seriesColour(index) {
  const lightness = (isDark() ? 58 : 36) + 7 * (index % 3);
  return index < PALETTE ? themeColour(`c${index}`) : `hsl(${((index * 137.508) % 360).toFixed(1)}, 65%, ${lightness}%)`;
}

const runColour = (run) => (isShown(run) ? seriesColour(state.chosen.indexOf(data.runs[run])) : themeColour("faint"));

// A run keeps a colour of the palette while it is chosen. The others take the first that are free.
function choosing(names) {
  const kept = state.chosen.slice(0, PALETTE).map((name) => (names.includes(name) ? name : null));
  const waiting = [...new Set([...state.chosen, ...names])].filter((name) => names.includes(name) && !kept.includes(name));
  return { chosen: [...kept.map((name) => name ?? waiting.shift() ?? null), ...waiting] };
}
