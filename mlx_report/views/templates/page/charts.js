// Builds Plotly traces and layouts from the chart data and the state, and draws them.

const DASH_STYLES = ["solid", "dot", "dash", "dashdot"];
const OUTLIER_FACTOR = 5; // A curve that should fall is clipped at this many times the highest first value.
const MAX_SPREAD = 1e6; // Values that are further apart than this factor cannot share an axis.

// Escapes text, since Plotly reads some HTML tags in names and expands templates that start with %.
const escapeForPlotly = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

// Formats a number. A value just below 1 gets more digits, or it would look like a perfect score.
function formatValue(value, digits) {
  while (Number(value.toPrecision(digits)) === 1 && value < 1) digits += 1;
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) >= 1e9 ? rounded.toExponential() : String(rounded);
}

// Formats a setting's number, with an exponent where that is shorter.
const formatSetting = (value) => (value.toExponential().length < String(value).length ? value.toExponential() : String(value));

// Returns a line's style. In a sweep, color shows the run and dashes the key. Otherwise color shows the key.
function getLineStyle(chart, key, run) {
  const position = chart.keys.indexOf(key);
  const stroke = isSweep ? (chart.keys.length - 1 - position) % DASH_STYLES.length : 0;
  return { color: isSweep ? runColor(run) : seriesColor(position), dash: DASH_STYLES[stroke], width: stroke ? 1.2 : 2 };
}

// Builds a trace. Each point's `text` is shown on hover, on a tap, or when the keyboard selects it.
function buildTrace(name, points, axis, describe) {
  const text = points.values.map((value, index) => {
    const minutes = axis === "minutes" ? `, ${points.minutes[index].toFixed(2)} min` : "";
    return value === null ? "" : `${name}<br>${describe(`step ${formatInteger(Math.round(points.steps[index]))}${minutes}`, value, index)}`;
  });
  return { name, x: points[axis], y: points.values, text, hoverinfo: "text" };
}

// Builds a line's traces: its stored values, their moving average, and a star at its best point.
function buildLineTraces(chart, line, axis) {
  const style = getLineStyle(chart, line.key, line.run);
  const name = escapeForPlotly(isSweep ? `${data.runs[line.run]} ${line.key}` : line.key);
  const isSparse = line.values.length < (line.isValidation ? 60 : 3);
  const isSmoothed = state.smoothing > 0 && !isSparse;
  const traces = [{
    ...buildTrace(name, line, axis, (position, value) => `${position}: ${formatValue(value, 6)}, as logged`),
    mode: isSparse ? "lines+markers" : "lines",
    line: isSmoothed ? { ...style, width: 1 } : style,
    marker: { color: style.color, size: 5 },
    opacity: isSmoothed ? 0.2 : 1,
  }];
  if (isSmoothed) {
    const means = smoothLine(line, state.smoothing);
    const describe = (position, value, index) => `around ${position}: ${formatValue(value, 4)}, the mean of ${formatInteger(means.counts[index])} reports`;
    traces.push({ ...buildTrace(name, means, axis, describe), name: `${name}, smoothed`, mode: "lines", line: style });
  }
  if (line.best) {
    traces.push({
      ...buildTrace(name, line.best, axis, (position, value) => `${position}: ${formatValue(value, 6)}, the best`),
      name: "best",
      mode: "markers",
      marker: { color: style.color, size: 15, symbol: "star", line: { color: themeColor("card"), width: 1 } },
    });
  }
  return traces;
}

// Returns the reason why a chart has nothing to show, or "" if it has values.
function explainEmptyChart(chart, lines, values) {
  if (values.length) return "";
  if (!state.chosen.some(Boolean)) return "No run is selected.";
  if (lines.length) return "None of its values is finite.";
  return chart.lines.some((line) => isShown(line.run)) ? "All lines are hidden. Click a name in the legend to show one." : "No selected run has this metric.";
}

// The next three functions add a sentence to `remarks` for whatever they omit.

// Returns the lines to draw, in drawing order, and the x axis to use.
function selectLines(chart, remarks) {
  const selected = chart.lines.filter((line) => isShown(line.run) && !state.hiddenKeys.includes(line.key));
  const timed = selected.filter((line) => line.minutes);
  const wantsMinutes = chart.isSampled || state.axis === "minutes";
  const axis = wantsMinutes && timed.length ? "minutes" : "steps";
  const lines = axis === "minutes" ? timed : selected;
  if (wantsMinutes && timed.length < selected.length) {
    remarks.push(timed.length ? "Runs without timestamps are not shown." : "There are no timestamps, so the axis shows steps.");
  }
  const thinned = lines.find((line) => line.stored);
  if (thinned) remarks.push(`Downsampled to the minima and maxima of ${formatInteger(thinned.stored)} reports.`);
  // Validation lines are drawn on top, and within each kind the leading run's.
  return { lines: lines.sort((a, b) => a.isValidation - b.isValidation || b.run - a.run), axis };
}

// Returns "log" if the user asked for it and the chart allows it, and otherwise "linear".
function chooseScale(chart, values, remarks) {
  if (!state.log || chart.isLinear || !values.length) return "linear";
  const positive = values.filter((value) => value > 0).length;
  if (!positive) remarks.push("No value is above 0, so the scale is linear.");
  else if (positive < values.length) remarks.push("Values of 0 or less are not on a log scale.");
  return positive ? "log" : "linear";
}

// Returns the highest value that belongs on a chart, or Infinity if none is an outlier.
function findCeiling(chart, lines) {
  if (chart.shouldFall) {
    const starts = lines.map((line) => line.values.find((value) => value > 0)).filter(Boolean);
    const start = maxOf(starts.filter((value) => value <= 100 * minOf(starts)));
    return start > 0 ? OUTLIER_FACTOR * start : Infinity;
  }
  if (chart.keys.length > 1) return Infinity;
  // One run's absurd setting, such as a learning rate of 1e30, must not flatten the other runs.
  const peaks = lines.map((line) => maxOf(line.values)).filter((peak) => peak > 0).sort((a, b) => a - b);
  return peaks.find((peak, index) => peaks[index + 1] > MAX_SPREAD * peak) ?? Infinity;
}

// Returns a y range for a flat curve or one with outliers, or null to let Plotly choose.
function computeDefaultYRange(chart, lines, values, remarks) {
  const low = minOf(values);
  const high = maxOf(values);
  if (low === high && low) return [0.5 * low, 1.5 * low].sort((a, b) => a - b);
  const ceiling = findCeiling(chart, lines);
  if (high <= ceiling || low > ceiling || state.unclipped.includes(chart.title)) return null;
  const top = 1.1 * maxOf(values.filter((value) => value <= ceiling));
  remarks.push(`Values up to ${high.toPrecision(3)} are above the chart.`);
  remarks.isClipped = true;
  return [low > 0 ? 0.8 * low : low, top];
}

// Builds the Plotly layout of an axis. `range` is in data units, also on a log scale.
function buildAxisLayout(scale, range, values) {
  const isLog = scale === "log";
  const fits = range && !(isLog && range[1] <= 0);
  const [low, high] = fits ? range : [minOf(values), maxOf(values)];
  const bounds = [isLog && low <= 0 ? minOf(values) : low, high];
  const decades = Math.log10(bounds[1] / bounds[0]);
  return {
    type: scale,
    ...(fits ? { range: isLog ? bounds.map(Math.log10) : bounds } : { autorange: true }),
    // Plotly would label every digit of a decade, on top of each other.
    ...(isLog && decades > 0.6 ? { dtick: decades < 2.5 ? "D2" : Math.ceil(decades / 6) } : { nticks: 6 }),
    tickformat: isLog || high >= 1e9 || high < 1e-3 ? ".4~g" : ",.6~r",
    gridcolor: themeColor("line"),
    zeroline: false,
    automargin: true,
  };
}

// Returns the range of the values, widened at each end by a share of its length.
const paddedRange = (values, share) => {
  const margin = share * (maxOf(values) - minOf(values)) || 0.5;
  return [minOf(values) - margin, maxOf(values) + margin];
};

// Returns a line's values within an x range, and the neighbor beyond each end that the line leads to.
function valuesWithin(xRange, line, axis) {
  const isNear = (index) => !xRange || ((line[axis][index + 1] ?? line[axis][index]) >= xRange[0] && (line[axis][index - 1] ?? line[axis][index]) <= xRange[1]);
  return line.values.filter((value, index) => value !== null && isNear(index));
}

// Builds the traces and axes of a chart of metrics over steps or minutes.
function buildLinePlot(chart, zoom, remarks) {
  const { lines, axis } = selectLines(chart, remarks);
  const xRange = getZoomRange(axis, zoom, lines);
  const stored = lines.flatMap((line) => valuesWithin(xRange, line, axis));
  const scale = chooseScale(chart, stored, remarks);
  const values = scale === "log" ? stored.filter((value) => value > 0) : stored;
  const xValues = lines.flatMap((line) => line[axis]);
  const wholeRange = xValues.length ? paddedRange(xValues, 0.02) : [0, 1];
  const isShort = axis === "steps" && maxOf(xRange ?? xValues) - minOf(xRange ?? xValues) < 6;
  const isOutOfView = !stored.length || (zoom?.y && (maxOf(values) < zoom.y[0] || minOf(values) > zoom.y[1]));
  const fitted = minOf(values) < maxOf(values) ? [minOf(values), maxOf(values)] : null;
  const visibleRange = xRange && fitted && (scale === "log" ? [fitted[0] / 1.05, fitted[1] * 1.05] : paddedRange(fitted, 0.06));
  const empty = explainEmptyChart(chart, lines, lines.flatMap((line) => valuesWithin(null, line, axis)));
  return {
    axis,
    wholeRange,
    empty: empty || (isOutOfView ? "There is no data in this range. Reset the zoom." : ""),
    traces: lines.flatMap((line) => buildLineTraces(chart, line, axis)),
    xaxis: { ...buildAxisLayout("linear", xRange ?? wholeRange, xValues), ...(isShort && { dtick: 1 }), tickformat: ",.9~r", title: { text: axis, standoff: 4 } },
    yaxis: buildAxisLayout(scale, zoom?.y ?? computeDefaultYRange(chart, lines, values, remarks) ?? visibleRange, values),
  };
}

// Builds the traces and axes of a chart of each run's best value against a setting.
function buildScatterPlot(chart, zoom, remarks) {
  const results = [...chart.results].sort((a, b) => isShown(a.run) - isShown(b.run) || b.run - a.run);
  const settings = results.map((result) => result.x);
  const areNumbers = settings.every((value) => typeof value === "number");
  const sizes = settings.map(Math.abs).filter(Boolean);
  const isNumeric = areNumbers && !(maxOf(sizes) > MAX_SPREAD * minOf(sizes));
  const toCategory = (value) => (areNumbers ? formatSetting(value) : escapeForPlotly(value));
  const x = isNumeric ? settings : settings.map(toCategory);
  const order = areNumbers && { categoryorder: "array", categoryarray: [...new Set(settings)].sort((a, b) => a - b).map(toCategory), nticks: 8 };
  if (areNumbers && !isNumeric) remarks.push("The values are too far apart for one scale, so they are evenly spaced.");
  const y = results.map((result) => result.y);
  const isWide = isNumeric && minOf(x) > 0 && maxOf(x) >= 10 * minOf(x);
  const scale = chooseScale(chart, y, remarks);
  const wholeRange = isNumeric ? paddedRange(isWide ? x.map(Math.log10) : x, 0.08) : [0, 1];
  const range = zoom?.x ?? wholeRange.map((end) => (isWide ? 10 ** end : end));
  const buildNumericAxis = () => ({ ...buildAxisLayout(isWide ? "log" : "linear", range, x), ...(isWide && { dtick: 1 }), ...(isWide && minOf(x) < 1e-3 && { tickformat: ".0e" }) });
  const trace = {
    x,
    y,
    mode: "markers",
    marker: { size: results.map((result) => (isShown(result.run) ? 10 : 6)), color: results.map((result) => runColor(result.run)), line: { width: 0 } },
    text: results.map((result, index) => `${escapeForPlotly(data.runs[result.run])}<br>${x[index]}: ${formatValue(result.y, 6)}, at step ${formatInteger(result.step)}`),
    hoverinfo: "text",
  };
  return {
    axis: "setting",
    wholeRange,
    empty: results.some((result) => isWithin(zoom?.x, result.x) && isWithin(zoom?.y, result.y)) ? "" : "There is no data in this range. Reset the zoom.",
    traces: [trace],
    xaxis: isNumeric ? buildNumericAxis() : { type: "category", automargin: true, fixedrange: true, showgrid: false, ...order },
    yaxis: buildAxisLayout(scale, zoom?.y, y.filter((value) => scale !== "log" || value > 0)),
  };
}

const baseLayout = () => ({
  paper_bgcolor: "rgba(0,0,0,0)",
  plot_bgcolor: "rgba(0,0,0,0)",
  font: { color: themeColor("muted"), size: 11, family: "-apple-system, system-ui, sans-serif" },
  margin: { l: 10, r: 16, t: 36, b: 10 },
  modebar: { bgcolor: "rgba(0,0,0,0)", color: themeColor("muted"), activecolor: themeColor("c0") },
  showlegend: false,
});

// Draws one chart, and updates its remarks and legend.
function drawChart(figure) {
  const chart = getChart(figure);
  const zoom = getZoom(figure);
  const element = figure.querySelector(".chart");
  const remarks = [];
  const buildPlot = chart.results ? buildScatterPlot : buildLinePlot;
  const { axis, wholeRange, empty, traces, xaxis, yaxis } = buildPlot(chart, zoom, remarks);
  const isNew = !element.data;
  element.dataset.axis = axis;
  element.wholeRange = wholeRange;
  const layout = { ...baseLayout(), xaxis, yaxis, hovermode: "closest", dragmode: element.layout?.dragmode ?? "zoom" };
  Plotly.react(element, traces, layout, PLOTLY_CONFIG);
  if (isNew) {
    listenForDrags(figure, element);
    element.on("plotly_afterplot", () => labelSelectedPoint(figure));
  }
  labelSelectedPoint(figure);
  figure.querySelector(".empty").textContent = empty;
  figure.querySelector(".remarks span").textContent = remarks.join(" ");
  figure.querySelector(".whole").hidden = !remarks.isClipped;
  for (const button of all(".key", figure)) {
    const { color, dash } = getLineStyle(chart, button.dataset.key, 0);
    button.setAttribute("aria-pressed", !state.hiddenKeys.includes(button.dataset.key));
    button.firstChild.style.borderTop = `2px ${{ solid: "solid", dot: "dotted" }[dash] ?? "dashed"} ${isSweep ? "" : color}`;
  }
}

// With many runs, drawing takes seconds. Charts are drawn in batches, so the page stays responsive.
const DRAWING_MILLISECONDS = 300;
let nextBatch = null;
let queue = [];

// Queues charts for drawing, those nearest to the viewport first.
function drawCharts(figures) {
  const distance = (figure) => Math.abs(figure.getBoundingClientRect().top - innerHeight / 3);
  queue = [...new Set([...queue, ...figures])].sort((a, b) => distance(a) - distance(b));
  const drawBatch = () => {
    const deadline = performance.now() + DRAWING_MILLISECONDS;
    while (queue.length && performance.now() < deadline) drawChart(queue.shift());
    document.body.setAttribute("aria-busy", queue.length > 0);
    if (queue.length) nextBatch = setTimeout(drawBatch);
  };
  clearTimeout(nextBatch);
  drawBatch();
}
