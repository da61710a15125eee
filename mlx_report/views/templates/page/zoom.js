// Which stretch of a chart is in sight.

const chartOf = (figure) => data.charts[figure.dataset.chart];
const zoomOf = (figure) => state.zoom[chartOf(figure).title];
const isWithin = (range, value) => !range || (range[0] <= value && value <= range[1]);

function setZoom(figure, zoom) {
  update({ zoom: { ...state.zoom, [chartOf(figure).title]: zoom } });
}

function resetZoom(figure) {
  remember({ unclipped: state.unclipped.filter((title) => title !== chartOf(figure).title) });
  setZoom(figure, undefined);
}

function interpolated(from, to, value) {
  const after = from.findIndex((each) => each >= value);
  if (after <= 0) return to.at(after);
  return to[after - 1] + ((to[after] - to[after - 1]) * (value - from[after - 1])) / (from[after] - from[after - 1]);
}

// A zoom that was made on the other axis becomes the range that holds the same reports.
function stretchOn(axis, zoom, lines) {
  if (!zoom?.x || zoom.axis === axis) return zoom?.x;
  const reaching = lines.filter((line) => line.minutes && line[zoom.axis][0] <= zoom.x[1] && line[zoom.axis].at(-1) >= zoom.x[0]);
  // A run's densest line knows its pace best.
  const densest = new Map(reaching.sort((a, b) => a.steps.length - b.steps.length).map((line) => [line.run, line]));
  const ends = [...densest.values()].flatMap((line) => zoom.x.map((end) => interpolated(line[zoom.axis], line[axis], end)));
  return lowest(ends) < highest(ends) ? [lowest(ends), highest(ends)] : undefined;
}

// In the axis's own coordinates, which are powers of ten on a log scale.
function showRange(figure, low, high) {
  const element = figure.querySelector(".chart");
  const { type } = element.layout.xaxis;
  const [first, last] = element.wholeRange;
  const width = Math.max(high - low, 1e-6 * (last - first));
  if (type === "category" || !(width < last - first)) return setZoom(figure, undefined);
  const start = Math.min(Math.max(low, first), last - width);
  const x = [start, start + width].map((end) => (type === "log" ? 10 ** end : end));
  setZoom(figure, { axis: element.dataset.axis, x });
}

// `around` is the place that stays put, from 0 at the left edge to 1 at the right.
function zoomBy(figure, factor, around = 0.5, range = figure.querySelector(".chart").layout.xaxis.range) {
  const [low, high] = range;
  const fixed = low + around * (high - low);
  showRange(figure, fixed - (fixed - low) / factor, fixed + (high - fixed) / factor);
}

function panBy(figure, widths) {
  const [low, high] = figure.querySelector(".chart").layout.xaxis.range;
  showRange(figure, low + widths * (high - low), high + widths * (high - low));
}

function followDrags(figure, element) {
  element.on("plotly_relayout", (changes) => {
    const zoom = { ...zoomOf(figure) };
    for (const name of ["x", "y"]) {
      const range = [0, 1].map((end) => changes[`${name}axis.range[${end}]`]);
      if (range.includes(undefined)) continue;
      zoom[name] = element.layout[`${name}axis`].type === "log" ? range.map((power) => 10 ** power) : range;
      if (name === "x") zoom.axis = element.dataset.axis;
    }
    if (JSON.stringify(zoom) !== JSON.stringify(zoomOf(figure) ?? {})) setZoom(figure, zoom);
  });
  element.on("plotly_doubleclick", () => resetZoom(figure));
}
