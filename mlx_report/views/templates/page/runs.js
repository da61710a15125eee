// The table of a sweep: sorting, filtering and choosing. The filter narrows the table, and ticks nothing.

const runRows = all("#runs tbody tr");
const everyRun = data.runs.map((_, run) => run);

const pairsOf = (words) => words.split(" ").filter((word) => word.includes("=")).map((word) => word.split(/=(.*)/));
const searchable = runRows.map((row, run) => {
  const words = row.dataset.words.toLowerCase();
  const settings = all("tr", byId(`settings-${run}`).querySelector(".pairs"));
  const pairs = settings.map((each) => [...each.cells].map((cell) => cell.textContent.toLowerCase()));
  return { words, differing: pairsOf(words), pairs: [...pairsOf(words), ...pairs] };
});

// So 1e-4 is 0.0001, and rank=1 is not rank=16.
const isSameValue = (typed, value) => typed === value || (value !== "" && Number(typed) === Number(value));

function passesFilter(run) {
  const { words, differing, pairs } = searchable[run];
  return state.filter.toLowerCase().replace(/\s*=\s*/g, "=").split(/\s+/).every((word) => {
    const [key, typed] = word.split(/=(.*)/);
    if (!typed) return words.includes(word) || differing.some(([, value]) => isSameValue(word, value));
    const wanted = key.replace(/^-+/, "").replaceAll("-", "_");
    return pairs.some(([name, value]) => name.replaceAll("-", "_").endsWith(wanted) && isSameValue(typed, value));
  });
}

function sortValue(row, column) {
  const cell = row.cells[column];
  const text = cell.dataset.value ?? cell.textContent.trim();
  return text === "" || text === "-" || text === "nan" ? null : Number.isNaN(Number(text)) ? text : Number(text);
}

function inOrder(rows, { column, direction }) {
  return [...rows].sort((...pair) => {
    const [a, b] = pair.map((row) => sortValue(row, column));
    if (a === null || b === null) return (a === null) - (b === null); // What is missing goes last.
    const areNumbers = typeof a === "number" && typeof b === "number";
    return direction * (areNumbers ? a - b : String(a).localeCompare(String(b), "en", { numeric: true }));
  });
}

function renderRuns() {
  const rows = state.sort ? inOrder(runRows, state.sort) : runRows;
  // Moving a row would take the keyboard's focus from it.
  if (rows.some((row, at) => row.sectionRowIndex !== at)) rows[0].parentNode.append(...rows);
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
  byId("chosen-count").textContent = `${listed} of ${data.runs.length} listed, ${everyRun.filter(isShown).length} ticked`;
  byId("legend")?.replaceChildren(...legend());
}

function legend() {
  const shown = everyRun.filter(isShown);
  const entries = shown.slice(0, 12).map((run) => runRows[run].querySelector(".run").cloneNode(true));
  const link = Object.assign(document.createElement("button"), { type: "button", className: "link" });
  link.textContent = shown.length > entries.length ? `and ${shown.length - entries.length} more` : "Choose";
  link.addEventListener("click", () => byId("filter").focus());
  return [...entries, link];
}

const namesOf = (isWanted) => everyRun.filter(isWanted).map((run) => data.runs[run]);

on("#filter", "input", (field) => ({ filter: field.value }));
on("#choose-all", "click", () => choosing(namesOf((run) => isShown(run) || passesFilter(run))));
on("#choose-none", "click", () => choosing([]));
on("#runs tbody input", "change", (box, at) => choosing(namesOf((run) => (run === at ? box.checked : isShown(run)))));
on(".sort", "click", (_, column) => {
  return { sort: { column, direction: state.sort?.column === column ? -state.sort.direction : 1 } };
});
