// Zooming and panning: which range of a chart is visible.

const getChart = (figure) => data.charts[figure.dataset.chart];
const getZoom = (figure) => state.zoom[getChart(figure).title];
const isWithin = (range, value) => !range || (range[0] <= value && value <= range[1]);

function setZoom(figure, zoom) {
  update({ zoom: { ...state.zoom, [getChart(figure).title]: zoom } });
}

function resetZoom(figure) {
  saveState({ unclipped: state.unclipped.filter((title) => title !== getChart(figure).title) });
  setZoom(figure, undefined);
}

// Maps a value linearly from one sorted list to a parallel one, clamped to its ends.
function interpolate(from, to, value) {
  const after = from.findIndex((known) => known >= value);
  if (after <= 0) return to.at(after);
  return to[after - 1] + ((to[after] - to[after - 1]) * (value - from[after - 1])) / (from[after] - from[after - 1]);
}

// Returns the zoomed x range. A zoom made on the other axis is converted to cover the same points.
function getZoomRange(axis, zoom, lines) {
  if (!zoom?.x || zoom.axis === axis) return zoom?.x;
  const overlapping = lines.filter((line) => line.minutes && line[zoom.axis][0] <= zoom.x[1] && line[zoom.axis].at(-1) >= zoom.x[0]);
  // A run's densest line maps steps to minutes most accurately.
  const densest = new Map(overlapping.sort((a, b) => a.steps.length - b.steps.length).map((line) => [line.run, line]));
  const ends = [...densest.values()].flatMap((line) => zoom.x.map((end) => interpolate(line[zoom.axis], line[axis], end)));
  return minOf(ends) < maxOf(ends) ? [minOf(ends), maxOf(ends)] : undefined;
}

// Zooms to an x range, kept within the data. On a log scale, `low` and `high` are exponents of ten.
function showRange(figure, low, high) {
  const element = figure.querySelector(".chart");
  const { type } = element.layout.xaxis;
  const [first, last] = element.wholeRange;
  const width = Math.max(high - low, 1e-6 * (last - first));
  const y = getZoom(figure)?.y; // A dragged y range stays until the reset.
  if (type === "category" || !(width < last - first)) return setZoom(figure, y && { y });
  const start = Math.min(Math.max(low, first), last - width);
  const x = [start, start + width].map((end) => (type === "log" ? 10 ** end : end));
  setZoom(figure, { axis: element.dataset.axis, x, y });
}

// Zooms in by a factor. `around` is the position that stays fixed, from 0 (left) to 1 (right).
function zoomBy(figure, factor, around = 0.5, range = figure.querySelector(".chart").layout.xaxis.range) {
  const [low, high] = range;
  const fixed = low + around * (high - low);
  showRange(figure, fixed - (fixed - low) / factor, fixed + (high - fixed) / factor);
}

// Pans by a multiple of the visible width.
function panBy(figure, widths) {
  const [low, high] = figure.querySelector(".chart").layout.xaxis.range;
  showRange(figure, low + widths * (high - low), high + widths * (high - low));
}

// Saves the range of Plotly's own zoom and pan in the state, and resets it on a double click.
function listenForDrags(figure, element) {
  element.on("plotly_relayout", (changes) => {
    const zoom = { ...getZoom(figure) };
    for (const name of ["x", "y"]) {
      const range = [0, 1].map((end) => changes[`${name}axis.range[${end}]`]);
      if (range.includes(undefined)) continue;
      zoom[name] = element.layout[`${name}axis`].type === "log" ? range.map((power) => 10 ** power) : range;
      if (name === "x") zoom.axis = element.dataset.axis;
    }
    if (JSON.stringify(zoom) !== JSON.stringify(getZoom(figure) ?? {})) setZoom(figure, zoom);
  });
  element.on("plotly_doubleclick", () => resetZoom(figure));
}
