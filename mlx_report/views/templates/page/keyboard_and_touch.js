// Zooming and selecting points without a mouse: by the toolbar, keyboard and touch.

const ZOOM_STEP = 2;

const zoomIn = (figure) => zoomBy(figure, ZOOM_STEP, getSelectedPointPosition(figure));
const zoomOut = (figure) => zoomBy(figure, 1 / ZOOM_STEP);

// Plotly's toolbar. Its own zoom buttons also halve the y range about its middle, where a loss
// curve rarely is, so these three act as the keys do. A new config would rebuild the toolbar.
const toolbarButton = (title, icon, action) => ({ name: title, title, icon: Plotly.Icons[icon], click: (element) => action(element.closest("figure")) });
const PLOTLY_CONFIG = {
  responsive: true,
  doubleClick: false,
  showTips: false,
  displaylogo: false,
  displayModeBar: true,
  modeBarButtons: [["zoom2d", "pan2d"], [toolbarButton("Zoom in", "zoom_plus", zoomIn), toolbarButton("Zoom out", "zoom_minus", zoomOut), toolbarButton("Reset", "home", resetZoom)]],
};

const KEYS = {
  "+": zoomIn,
  "=": zoomIn,
  "-": zoomOut,
  0: resetZoom,
  Escape: resetZoom,
  ArrowRight: (figure) => selectNextPoint(figure, 1),
  ArrowLeft: (figure) => selectNextPoint(figure, -1),
  ArrowUp: (figure) => selectNextLine(figure, 1),
  ArrowDown: (figure) => selectNextLine(figure, -1),
};

// Lists every drawn point, with its position in pixels.
function listPoints(figure) {
  const element = figure.querySelector(".chart");
  const { xaxis, yaxis } = element._fullLayout;
  return element.data.flatMap((trace, curveNumber) => {
    const points = trace.y.map((y, pointNumber) => ({ curveNumber, pointNumber, name: trace.name, x: trace.x[pointNumber], y }));
    const placed = points.filter(({ y }) => y !== null).map((point) => ({ ...point, left: xaxis.d2p(point.x), top: yaxis.d2p(point.y) }));
    return placed.map((point) => ({ ...point, isVisible: isWithin([-0.5, xaxis._length + 0.5], point.left) }));
  });
}

const nearest = (points, distance) => points.reduce((a, b) => (distance(b) < distance(a) ? b : a), points[0]);
// Points are compared by value, since smoothing or a newer page changes their numbers.
const isSamePoint = (a, b) => a.name === b?.name && a.x === b?.x && a.y === b?.y;
const getSelectedPoint = (figure) => listPoints(figure).find((point) => isSamePoint(point, state.selectedPoints[getChart(figure).title]) && point.isVisible);

// Returns the selected point's position, from 0 at the left edge to 1 at the right, or else 0.5.
function getSelectedPointPosition(figure) {
  const point = getSelectedPoint(figure);
  return point ? point.left / figure.querySelector(".chart")._fullLayout.xaxis._length : 0.5;
}

// Selects a point, pans to it if it is out of view, and shows its value.
function selectPoint(figure, point) {
  if (!point) return;
  const element = figure.querySelector(".chart");
  if (!point.isVisible) panBy(figure, point.left / element._fullLayout.xaxis._length - 0.5);
  const { name, x, y } = point;
  saveState({ selectedPoints: { ...state.selectedPoints, [getChart(figure).title]: { name, x, y } } });
  labelSelectedPoint(figure);
}

// Puts the label at the selected point, or removes it if that is out of view. Plotly would leave
// it at its old pixel when the chart is redrawn.
function labelSelectedPoint(figure) {
  if (!state.selectedPoints[getChart(figure).title]) return;
  const element = figure.querySelector(".chart");
  const point = getSelectedPoint(figure);
  const label = point ? element.data[point.curveNumber].text[point.pointNumber] : "";
  figure.querySelector("output").innerHTML = label.replace("<br>", ", "); // The text was escaped for Plotly.
  Plotly.Fx.unhover(element);
  if (point && isWithin([-0.5, element._fullLayout.yaxis._length + 0.5], point.top)) {
    Plotly.Fx.hover(element, [{ curveNumber: point.curveNumber, pointNumber: point.pointNumber }]);
  }
}

// Moves the selection one point along its line, or selects the first visible point.
function selectNextPoint(figure, direction) {
  const points = listPoints(figure);
  const selected = getSelectedPoint(figure);
  const linePoints = points.filter((point) => point.curveNumber === selected?.curveNumber);
  const next = linePoints[linePoints.findIndex((point) => isSamePoint(point, selected)) + direction];
  selectPoint(figure, selected ? next : points.find((point) => point.isVisible));
}

// Moves the selection to the nearest point of the next or the previous line.
function selectNextLine(figure, direction) {
  const points = listPoints(figure).filter((point) => point.isVisible);
  const selected = getSelectedPoint(figure);
  const lines = [...new Set(points.map((point) => point.curveNumber))];
  const line = lines.at((lines.indexOf(selected?.curveNumber) + direction) % lines.length);
  selectPoint(figure, nearest(points.filter((point) => point.curveNumber === line), (point) => Math.abs(point.left - (selected?.left ?? 0))));
}

// Handles touch: one finger scrolls the page or pans, a tap selects the nearest point, and a pinch zooms.
function listenForTouch(figure, element) {
  const area = () => element.querySelector(".nsewdrag").getBoundingClientRect();
  const spread = ([a, b]) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
  let pinch = null;
  let tap = null;
  const listen = (event, handle) => element.addEventListener(event, handle, { passive: false, capture: true });
  listen("touchstart", (event) => {
    const fingers = [...event.touches];
    tap = null;
    if (event.target.closest(".modebar") || (element.layout.dragmode === "pan" && fingers.length === 1)) return;
    event.stopPropagation(); // Plotly would start a drag.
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
    event.preventDefault(); // Suppress the mouse events that would follow.
    const x = tap.x - area().left;
    const y = tap.y - area().top;
    const visiblePoints = listPoints(figure).filter((point) => point.isVisible);
    selectPoint(figure, nearest(visiblePoints, (point) => Math.hypot(point.left - x, point.top - y)));
  });
}

for (const figure of all("[data-chart]")) {
  const element = figure.querySelector(".chart");
  element.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(KEYS, event.key) || event.metaKey || event.ctrlKey || event.altKey) return;
    event.preventDefault();
    KEYS[event.key](figure);
  });
  listenForTouch(figure, element);
}
