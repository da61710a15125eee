// From the state to the page, and from its controls to the state.

// A strip shows its first and best step, and the latest up to the slider's.
function renderGallery(gallery) {
  const steps = gallery.dataset.steps.split(" ").map(Number);
  const place = Math.max(steps.findLastIndex((step) => step <= (state.galleryPlaces[gallery.id] ?? Infinity)), 0);
  for (const slider of all("input", gallery)) slider.value = place;
  for (const output of all("output", gallery)) output.value = grouped(steps[place]);
  for (const strip of all(".strip", gallery)) {
    const figures = all("[data-step]", strip);
    const current = figures.findLast((figure) => Number(figure.dataset.step) <= steps[place]);
    for (const figure of figures) figure.hidden = figure !== current && !figure.classList.contains("pinned");
  }
}

function silenceTheHidden() {
  for (const player of all("audio")) if (player.closest("[hidden], details:not([open])")) player.pause();
}

// A Mac and a phone hide their scroll bars.
function markScrolling(part) {
  const ways = [
    part.scrollWidth - part.scrollLeft > part.clientWidth + 1 && "→",
    part.scrollHeight - part.scrollTop > part.clientHeight + 1 && "↓",
  ].filter(Boolean);
  const scrolls = part.scrollWidth > part.clientWidth + 1 || part.scrollHeight > part.clientHeight + 1;
  part.nextElementSibling.hidden = !scrolls;
  part.nextElementSibling.textContent = ways.length ? `Scroll for more ${ways.join(" ")}` : "\u00a0";
  part.tabIndex = scrolls ? 0 : -1;
}

// A browser takes what lies under a sticky bar to be in sight.
function uncover(focused) {
  const bars = [byId("bar"), byId("legend"), focused.closest("tbody")?.parentNode.querySelector("thead th")];
  for (const bar of bars.filter((each) => each && getComputedStyle(each).position === "sticky").reverse()) {
    const [cover, box] = [bar.getBoundingClientRect(), focused.getBoundingClientRect()];
    if (bar.contains(focused) || box.top >= cover.bottom || box.bottom <= cover.top) continue;
    (bar.closest(".scroll") ?? window).scrollBy(0, box.top - cover.bottom - 8);
  }
}

let drawnState = null;

function render() {
  document.documentElement.classList.toggle("dark", isDark());
  if (isSweep) renderRuns();
  for (const part of all("[data-runs]")) part.hidden = !part.dataset.runs.split(" ").some(isShown);
  for (const dot of all("[data-colour]")) dot.style.background = runColour(Number(dot.dataset.colour));
  all(".gallery").forEach(renderGallery);
  silenceTheHidden();
  if (byId("controls")) {
    byId("smoothing").value = state.smoothing;
    byId("log").checked = state.log;
    byId("axis").value = state.axis;
  }
  const { chosen, hiddenKeys, zoom, unclipped, smoothing, log, axis } = state;
  const toDraw = { ofAll: JSON.stringify([chosen, hiddenKeys, unclipped, smoothing, log, axis, isDark()]), zoom };
  const isAllNew = toDraw.ofAll !== drawnState?.ofAll;
  if (isAllNew) drawStandings();
  if (isAllNew) for (const reading of all(".zoom output")) reading.textContent = "";
  drawCharts(all("[data-chart]").filter((figure) => isAllNew || zoomOf(figure) !== drawnState.zoom[chartOf(figure).title]));
  drawnState = toDraw;
}

on("#theme", "click", () => ({ dark: !isDark() }));
on("#smoothing", "input", (slider) => ({ smoothing: Number(slider.value) }));
on("#log", "change", (box) => ({ log: box.checked }));
on("#axis", "change", (menu) => ({ axis: menu.value }));
on(".key", "click", (button) => ({ hiddenKeys: toggled(state.hiddenKeys, button.dataset.key) }));
on(".whole", "click", (button) => ({ unclipped: [...state.unclipped, chartOf(button.closest("figure")).title] }));
on(".gallery input", "input", (slider) => {
  const gallery = slider.closest(".gallery");
  const steps = gallery.dataset.steps.split(" ").map(Number);
  // At its end, it stays with the latest.
  const step = slider.value === slider.max ? null : steps[slider.value];
  return { galleryPlaces: { ...state.galleryPlaces, [gallery.id]: step } };
});

for (const part of all("details")) {
  part.open = state.open[part.id] ?? part.open;
  part.addEventListener("toggle", () => {
    remember({ open: { ...state.open, [part.id]: part.open } });
    silenceTheHidden();
  });
}

const resizing = new ResizeObserver((changes) => {
  requestAnimationFrame(() => changes.forEach(({ target }) => markScrolling(target.closest(".scroll"))));
});
for (const part of all(".scroll")) {
  part.after(Object.assign(document.createElement("p"), { className: "muted more", hidden: true }));
  part.addEventListener("scroll", () => markScrolling(part));
  for (const each of [part, part.firstElementChild]) resizing.observe(each);
}

for (const button of all(".copy")) {
  button.addEventListener("click", async () => {
    const text = button.previousElementSibling;
    getSelection().selectAllChildren(text); // So that it can be copied by hand, where we may not.
    const isCopied = await navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
    button.textContent = isCopied || document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}

darkSystem.addEventListener("change", render);
addEventListener("focusin", ({ target }) => target.matches(":focus-visible") && requestAnimationFrame(() => uncover(target)));
addEventListener("pageshow", render);
render();
