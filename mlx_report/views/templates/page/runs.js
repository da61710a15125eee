// The runs table of a sweep: sorting, filtering and selecting. Filtering hides rows, but selects nothing.

const runRows = all("#runs tbody tr");
const runIndices = data.runs.map((_, run) => run);

const parseAssignments = (words) => words.split(" ").filter((word) => word.includes("=")).map((word) => word.split(/=(.*)/));
const searchable = runRows.map((row, run) => {
  const words = row.dataset.words.toLowerCase();
  const settings = all("tr", byId(`settings-${run}`).querySelector(".pairs"));
  const pairs = settings.map((setting) => [...setting.cells].map((cell) => cell.textContent.toLowerCase()));
  return { words, differing: parseAssignments(words), pairs: [...parseAssignments(words), ...pairs] };
});

// Compares whole values, as numbers if possible: 1e-4 matches 0.0001, but 1 does not match 16.
const isSameValue = (typed, value) => typed === value || (value !== "" && Number(typed) === Number(value));

// Returns whether a run matches every word and every setting=value in the filter.
function passesFilter(run) {
  const { words, differing, pairs } = searchable[run];
  return state.filter.toLowerCase().replace(/\s*=\s*/g, "=").split(/\s+/).every((word) => {
    const [key, typed] = word.split(/=(.*)/);
    if (!typed) return words.includes(word) || differing.some(([, value]) => isSameValue(word, value));
    const suffix = key.replace(/^-+/, "").replaceAll("-", "_");
    return pairs.some(([name, value]) => name.replaceAll("-", "_").endsWith(suffix) && isSameValue(typed, value));
  });
}

// Returns a cell's number or text, or null if it has no value.
function sortValue(row, column) {
  const cell = row.cells[column];
  const text = cell.dataset.value ?? cell.textContent.trim();
  if (text === "" || text === "-" || text === "nan") return null;
  return Number.isNaN(Number(text)) ? text : Number(text);
}

function sortRows(rows, { column, direction }) {
  return [...rows].sort((...pair) => {
    const [a, b] = pair.map((row) => sortValue(row, column));
    if (a === null || b === null) return (a === null) - (b === null); // Missing values go last.
    const areNumbers = typeof a === "number" && typeof b === "number";
    return direction * (areNumbers ? a - b : String(a).localeCompare(String(b), "en", { numeric: true }));
  });
}

// Updates the table's order, visible rows and checkboxes, and the legend, from the state.
function renderRuns() {
  const rows = state.sort ? sortRows(runRows, state.sort) : runRows;
  // Moving a row would take the keyboard's focus from it.
  if (rows.some((row, index) => row.sectionRowIndex !== index)) rows[0].parentNode.append(...rows);
  runRows.forEach((row, run) => {
    row.hidden = !passesFilter(run);
    row.querySelector("input").checked = isShown(run);
  });
  all("#runs th").forEach((heading, column) => {
    const direction = state.sort?.column === column ? state.sort.direction : 0;
    heading.setAttribute("aria-sort", ["descending", "none", "ascending"][direction + 1]);
  });
  if (byId("filter").value !== state.filter) byId("filter").value = state.filter;
  const listed = runRows.filter((row) => !row.hidden).length;
  byId("chosen-count").textContent = `${listed} of ${data.runs.length} listed, ${runIndices.filter(isShown).length} selected`;
  byId("legend")?.replaceChildren(...buildLegend());
}

// Builds the legend: the first few selected runs, and a link to the table.
function buildLegend() {
  const shown = runIndices.filter(isShown);
  const entries = shown.slice(0, 12).map((run) => runRows[run].querySelector(".run").cloneNode(true));
  const link = Object.assign(document.createElement("button"), { type: "button", className: "link" });
  link.textContent = shown.length > entries.length ? `and ${shown.length - entries.length} more` : "Select runs";
  link.addEventListener("click", () => byId("filter").focus());
  return [...entries, link];
}

const listRunNames = (predicate) => runIndices.filter(predicate).map((run) => data.runs[run]);

on("#filter", "input", (field) => ({ filter: field.value }));
on("#choose-all", "click", () => selectRuns(listRunNames((run) => isShown(run) || passesFilter(run))));
on("#choose-none", "click", () => selectRuns([]));
on("#runs tbody input", "change", (box, index) => selectRuns(listRunNames((run) => (run === index ? box.checked : isShown(run)))));
on(".sort", "click", (_, column) => {
  return { sort: { column, direction: state.sort?.column === column ? -state.sort.direction : 1 } };
});
