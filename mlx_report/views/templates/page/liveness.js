// Shows the page's age, stops calling a run alive that may be dead, and loads newer pages.
//
// A page that is opened as a file cannot fetch anything, but it can load a script. So a run's own
// page has one beside it, which calls `onPageWritten` with the time of the newest page.

const IDLE_SECONDS = 4;
const GRACE_SECONDS = 60; // An update may be this late before the run is in doubt.
const CHECK_SECONDS = 2;

let newestWritten = data.written;
let busyAt = 0;

function formatAge(seconds) {
  const [unit, length] = [["day", 86400], ["hour", 3600], ["minute", 60]].find(([, size]) => seconds >= size) ?? ["second", 1];
  return new Intl.RelativeTimeFormat("en").format(-Math.floor(seconds / length), unit);
}

function renderAge() {
  const age = Math.max(Date.now() / 1000 - data.written, 0);
  const isLive = all(".status.running, .status.unknown").length > 0;
  // A text that keeps changing would drop the reader's selection.
  if (isLive && getSelection().isCollapsed) byId("age").textContent = `updated ${formatAge(age)}`;
  const isOverdue = Date.now() / 1000 - newestWritten > (data.follow ?? 0) + GRACE_SECONDS;
  if (!isOverdue || !all(".status.running").length) return;
  for (const status of all(".status.running")) {
    status.classList.replace("running", "unknown");
    status.firstChild.textContent = data.follow ? "may have died" : "was running";
  }
  byId("outlook")?.remove();
  const time = new Date(1000 * data.written).toLocaleString();
  byId("stale").textContent = data.follow
    ? `No update since ${time}, so the run may have died. To find out, run mlx_report show.`
    : `This is a snapshot from ${time}. What was running then may have ended or died since.`;
  byId("stale").hidden = false;
}

// Reloads if there is a newer page, at a moment when the reader is idle.
function onPageWritten(written) {
  newestWritten = Math.max(written, data.written);
  const isBusy = Date.now() - busyAt < 1000 * IDLE_SECONDS || all("audio").some((player) => !player.paused);
  if (written === data.written || written === state.reloadedFor || isBusy || document.hidden) return;
  saveState({ reloadedFor: written });
  saveReadingPosition();
  location.reload();
}

function checkForNewerPage() {
  const script = Object.assign(document.createElement("script"), { src: `${data.stamp}?${Date.now()}` });
  script.onload = script.onerror = () => {
    script.remove();
    renderAge();
    setTimeout(checkForNewerPage, 1000 * CHECK_SECONDS);
  };
  document.head.append(script);
}

renderAge();
if (data.stamp) {
  for (const event of ["pointerdown", "pointermove", "keydown", "wheel", "touchmove", "input"]) {
    addEventListener(event, () => (busyAt = Date.now()), { passive: true, capture: true });
  }
  setTimeout(checkForNewerPage, 1000 * CHECK_SECONDS);
} else {
  setInterval(renderAge, 1000 * CHECK_SECONDS);
}
