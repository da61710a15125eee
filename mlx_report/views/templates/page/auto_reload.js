// The page of a live run loads itself anew, in a moment when its reader is doing nothing.

const IDLE_SECONDS = 4;
const SILENT_SECONDS = 900; // After so long, the run may have died with nobody left to say so.

function follow() {
  let [loadedAt, busyAt] = [Date.now(), 0];
  for (const event of ["pointerdown", "pointermove", "keydown", "wheel", "touchmove", "input"]) {
    addEventListener(event, () => (busyAt = Date.now()), { passive: true, capture: true });
  }
  const focusable = () => all("button, input, select, summary, .chart");
  if (state.place) {
    focusable()[state.place.focus]?.focus({ preventScroll: true });
    scrollTo(0, state.place.top);
    remember({ place: null });
  }
  const look = () => {
    const age = Date.now() / 1000 - data.written;
    const time = new Date(1000 * data.written).toLocaleString();
    byId("age").textContent = `as of ${time}`;
    if (age > SILENT_SECONDS) {
      Object.assign(document.querySelector("h1 .status"), { className: "status", textContent: "no news: it may have died" });
      byId("outlook").hidden = true;
    }
    const isBusy = Date.now() - busyAt < 1000 * IDLE_SECONDS || all("audio").some((player) => !player.paused);
    if (Date.now() - loadedAt >= 1000 * data.follow && !isBusy && !document.hidden) {
      loadedAt = Date.now();
      remember({ place: { top: scrollY, focus: focusable().indexOf(document.activeElement) } });
      location.reload();
    }
  };
  look();
  setInterval(look, 500);
}

if (data.follow) follow();
