// Renders the page from the state, and connects the controls to the state.

// Shows, in each row of a gallery, the first step, the best step, and the latest up to the slider's.
function renderGallery(gallery) {
  const steps = gallery.dataset.steps.split(" ").map(Number);
  const position = Math.max(steps.findLastIndex((step) => step <= (state.galleryPlaces[gallery.id] ?? Infinity)), 0);
  for (const slider of all("input", gallery)) slider.value = position;
  for (const output of all("output", gallery)) output.value = formatInteger(steps[position]);
  for (const strip of all(".strip", gallery)) {
    const figures = all("[data-step]", strip);
    const current = figures.findLast((figure) => Number(figure.dataset.step) <= steps[position]);
    for (const figure of figures) figure.hidden = figure !== current && !figure.classList.contains("pinned");
  }
}

function pauseHiddenAudio() {
  for (const player of all("audio")) if (player.closest("[hidden], details:not([open])")) player.pause();
}

// Shows "Scroll for more" under a table that overflows, since macOS and phones hide scroll bars.
function updateScrollHint(element) {
  const arrows = [
    element.scrollWidth - element.scrollLeft > element.clientWidth + 1 && "→",
    element.scrollHeight - element.scrollTop > element.clientHeight + 1 && "↓",
  ].filter(Boolean);
  const scrolls = element.scrollWidth > element.clientWidth + 1 || element.scrollHeight > element.clientHeight + 1;
  element.nextElementSibling.hidden = !scrolls;
  element.nextElementSibling.textContent = arrows.length ? `Scroll for more ${arrows.join(" ")}` : "\u00a0";
  element.tabIndex = scrolls ? 0 : -1;
}

// Scrolls a focused element out from under the sticky bars, which a browser does not account for.
function scrollClearOfStickyBars(focused) {
  const bars = [byId("bar"), byId("legend"), focused.closest("tbody")?.parentNode.querySelector("thead th")];
  for (const bar of bars.filter((element) => element && getComputedStyle(element).position === "sticky").reverse()) {
    const cover = bar.getBoundingClientRect();
    const box = focused.getBoundingClientRect();
    if (bar.contains(focused) || box.top >= cover.bottom || box.bottom <= cover.top) continue;
    (bar.closest(".scroll") ?? window).scrollBy(0, box.top - cover.bottom - 8);
  }
}

let drawnState = null;

// Updates the whole page from the state. Only the charts that a change affects are redrawn.
function render() {
  document.documentElement.classList.toggle("dark", isDark());
  if (isSweep) renderRuns();
  for (const element of all("[data-runs]")) element.hidden = !element.dataset.runs.split(" ").some(isShown);
  for (const dot of all("[data-colour]")) dot.style.background = runColor(Number(dot.dataset.colour));
  all(".gallery").forEach(renderGallery);
  all(".answer-filter").forEach(renderAnswers);
  pauseHiddenAudio();
  if (byId("controls")) {
    byId("smoothing").value = state.smoothing;
    byId("log").checked = state.log;
    byId("axis").value = state.axis;
  }
  const { chosen, hiddenKeys, zoom, unclipped, smoothing, log, axis } = state;
  const toDraw = { shared: JSON.stringify([chosen, hiddenKeys, unclipped, smoothing, log, axis, isDark()]), zoom };
  const redrawAll = toDraw.shared !== drawnState?.shared;
  drawCharts(all("[data-chart]").filter((figure) => redrawAll || getZoom(figure) !== drawnState.zoom[getChart(figure).title]));
  drawnState = toDraw;
}

on("#theme", "click", () => ({ dark: !isDark() }));
on("#smoothing", "input", (slider) => ({ smoothing: Number(slider.value) }));
on("#log", "change", (box) => ({ log: box.checked }));
on("#axis", "change", (menu) => ({ axis: menu.value }));
on(".key", "click", (button) => ({ hiddenKeys: toggleItem(state.hiddenKeys, button.dataset.key) }));
on(".whole", "click", (button) => ({ unclipped: [...state.unclipped, getChart(button.closest("figure")).title] }));
on(".gallery input", "input", (slider) => {
  const gallery = slider.closest(".gallery");
  const steps = gallery.dataset.steps.split(" ").map(Number);
  // At its right end, the slider follows the latest step.
  const step = slider.value === slider.max ? null : steps[slider.value];
  return { galleryPlaces: { ...state.galleryPlaces, [gallery.id]: step } };
});

for (const element of all("details")) {
  element.open = state.open[element.id] ?? element.open;
  element.addEventListener("toggle", () => {
    saveState({ open: { ...state.open, [element.id]: element.open } });
    pauseHiddenAudio();
  });
}

const resizeObserver = new ResizeObserver((changes) => {
  requestAnimationFrame(() => changes.forEach(({ target }) => updateScrollHint(target.closest(".scroll"))));
});
for (const element of all(".scroll")) {
  element.after(Object.assign(document.createElement("p"), { className: "muted more", hidden: true }));
  element.addEventListener("scroll", () => updateScrollHint(element));
  resizeObserver.observe(element);
  resizeObserver.observe(element.firstElementChild);
}

for (const button of all(".copy")) {
  button.addEventListener("click", async () => {
    const text = button.previousElementSibling;
    getSelection().selectAllChildren(text); // If the clipboard is off limits, the user can still copy the selection.
    const isCopied = await navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
    button.textContent = isCopied || document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}

darkSystem.addEventListener("change", render);
addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && requestAnimationFrame(() => scrollClearOfStickyBars(target)));
addEventListener("pageshow", render);
render();
