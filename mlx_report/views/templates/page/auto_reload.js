// Reloads the page of a live run periodically, at a moment when the reader is idle.

const IDLE_SECONDS = 4;
const STALE_SECONDS = 900; // A page this old may belong to a run that died without updating it.

// Restores the scroll position and focus from before the last reload, and starts the reload timer.
function startAutoReload() {
  let loadedAt = Date.now();
  let busyAt = 0;
  for (const event of ["pointerdown", "pointermove", "keydown", "wheel", "touchmove", "input"]) {
    addEventListener(event, () => (busyAt = Date.now()), { passive: true, capture: true });
  }
  const focusable = () => all("button, input, select, summary, .chart");
  if (state.place) {
    focusable()[state.place.focus]?.focus({ preventScroll: true });
    scrollTo(0, state.place.top);
    saveState({ place: null });
  }
  const reloadIfDue = () => {
    const age = Date.now() / 1000 - data.written;
    const time = new Date(1000 * data.written).toLocaleString();
    byId("age").textContent = `as of ${time}`;
    if (age > STALE_SECONDS) {
      Object.assign(document.querySelector("h1 .status"), { className: "status", textContent: "no news: it may have died" });
      byId("outlook").hidden = true;
    }
    const isBusy = Date.now() - busyAt < 1000 * IDLE_SECONDS || all("audio").some((player) => !player.paused);
    if (Date.now() - loadedAt >= 1000 * data.follow && !isBusy && !document.hidden) {
      loadedAt = Date.now();
      saveState({ place: { top: scrollY, focus: focusable().indexOf(document.activeElement) } });
      location.reload();
    }
  };
  reloadIfDue();
  setInterval(reloadIfDue, 500);
}

if (data.follow) startAutoReload();
