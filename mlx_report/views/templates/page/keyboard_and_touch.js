// Zooming and reading points without a mouse: by buttons, keys and fingers.

const ZOOM_STEP = 2;

const ACTIONS = {
  "+": (figure) => zoomBy(figure, ZOOM_STEP, placeOfTheReading(figure)),
  "-": (figure) => zoomBy(figure, 1 / ZOOM_STEP),
  left: (figure) => panBy(figure, -0.5),
  right: (figure) => panBy(figure, 0.5),
  0: resetZoom,
};
const KEYS = {
  ...ACTIONS,
  "=": ACTIONS["+"],
  Escape: resetZoom,
  ArrowRight: (figure) => readOn(figure, 1),
  ArrowLeft: (figure) => readOn(figure, -1),
  ArrowUp: (figure) => readAnotherLine(figure, 1),
  ArrowDown: (figure) => readAnotherLine(figure, -1),
};

// Every point that is drawn, with its place in pixels.
function pointsOf(figure) {
  const element = figure.querySelector(".chart");
  const { xaxis, yaxis } = element._fullLayout;
  return element.data.flatMap((trace, curveNumber) => {
    const points = trace.y.map((y, pointNumber) => ({ curveNumber, pointNumber, x: trace.x[pointNumber], y }));
    const placed = points.filter(({ y }) => y !== null).map((each) => ({ ...each, left: xaxis.d2p(each.x), top: yaxis.d2p(each.y) }));
    return placed.map((each) => ({ ...each, isInSight: isWithin([-0.5, xaxis._length + 0.5], each.left) }));
  });
}

const nearest = (points, distance) => points.reduce((a, b) => (distance(b) < distance(a) ? b : a), points[0]);
const isSamePoint = (a, b) => a.curveNumber === b?.curveNumber && a.pointNumber === b?.pointNumber;
const readingOf = (figure) => pointsOf(figure).find((point) => isSamePoint(point, figure.reading) && point.isInSight);

function placeOfTheReading(figure) {
  const point = readingOf(figure);
  return point ? point.left / figure.querySelector(".chart")._fullLayout.xaxis._length : 0.5;
}

function read(figure, point) {
  if (!point) return;
  const element = figure.querySelector(".chart");
  if (!point.isInSight) panBy(figure, point.left / element._fullLayout.xaxis._length - 0.5);
  const { curveNumber, pointNumber } = (figure.reading = point);
  const words = element.data[curveNumber].text[pointNumber];
  figure.querySelector("output").innerHTML = words.replace("<br>", ", "); // It is escaped, as for Plotly.
  Plotly.Fx.hover(element, [{ curveNumber, pointNumber }]);
}

function readOn(figure, direction) {
  const [points, now] = [pointsOf(figure), readingOf(figure)];
  const ofItsLine = points.filter((point) => point.curveNumber === now?.curveNumber);
  const next = ofItsLine[ofItsLine.findIndex((point) => isSamePoint(point, now)) + direction];
  read(figure, now ? next : points.find((point) => point.isInSight));
}

function readAnotherLine(figure, direction) {
  const [points, now] = [pointsOf(figure).filter((point) => point.isInSight), readingOf(figure)];
  const lines = [...new Set(points.map((point) => point.curveNumber))];
  const line = lines.at((lines.indexOf(now?.curveNumber) + direction) % lines.length);
  read(figure, nearest(points.filter((point) => point.curveNumber === line), (point) => Math.abs(point.left - (now?.left ?? 0))));
}

// One finger scrolls the page, a tap reads the nearest point, and two fingers zoom.
function followFingers(figure, element) {
  const area = () => element.querySelector(".nsewdrag").getBoundingClientRect();
  const spread = ([a, b]) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
  let pinch = null;
  let tap = null;
  const listen = (event, handle) => element.addEventListener(event, handle, { passive: false, capture: true });
  listen("touchstart", (event) => {
    event.stopPropagation(); // Plotly would start a drag.
    const fingers = [...event.touches];
    tap = fingers.length === 1 ? { x: fingers[0].clientX, y: fingers[0].clientY } : null;
    if (fingers.length !== 2) return;
    event.preventDefault();
    const around = ((fingers[0].clientX + fingers[1].clientX) / 2 - area().left) / area().width;
    pinch = { spread: spread(fingers), around, range: [...element.layout.xaxis.range] };
  });
  listen("touchmove", (event) => {
    const [finger] = event.touches;
    if (tap && Math.hypot(finger.clientX - tap.x, finger.clientY - tap.y) > 10) tap = null;
    if (!pinch || event.touches.length !== 2) return;
    event.preventDefault();
    zoomBy(figure, spread(event.touches) / pinch.spread, pinch.around, pinch.range);
  });
  listen("touchend", (event) => {
    pinch = null;
    if (!tap) return;
    event.preventDefault(); // No mouse events are to follow.
    const [x, y] = [tap.x - area().left, tap.y - area().top];
    const inSight = pointsOf(figure).filter((point) => point.isInSight);
    read(figure, nearest(inSight, (point) => Math.hypot(point.left - x, point.top - y)));
  });
}

for (const figure of all("[data-chart]")) {
  const element = figure.querySelector(".chart");
  for (const button of all("[data-action]", figure)) {
    button.addEventListener("click", () => ACTIONS[button.dataset.action](figure));
  }
  element.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(KEYS, event.key) || event.metaKey || event.ctrlKey || event.altKey) return;
    event.preventDefault();
    KEYS[event.key](figure);
  });
  followFingers(figure, element);
}
