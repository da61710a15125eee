// From the state to Plotly's traces and layouts.

const STROKES = ["solid", "dot", "dash", "dashdot"];
const OUTLIER = 5; // times the highest start of a curve that should fall

// Plotly reads a few HTML tags in names, and fills in templates that start with a percent sign.
const plain = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

// A value just short of 1 gets more digits, or it would pass for a perfect score.
function figureOf(value, digits) {
  while (Number(value.toPrecision(digits)) === 1 && value < 1) digits += 1;
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) >= 1e9 ? rounded.toExponential() : String(rounded);
}

// In a sweep, colour tells the runs apart and the stroke the keys. Otherwise colour does the keys.
function styleOf(chart, key, run) {
  const place = chart.keys.indexOf(key);
  const stroke = isSweep ? (chart.keys.length - 1 - place) % STROKES.length : 0;
  return { color: isSweep ? runColour(run) : seriesColour(place), dash: STROKES[stroke], width: stroke ? 1.2 : 2 };
}

// Each point's `text` is what a hover, a tap or a key shows of it.
function traceOf(name, points, axis, describe) {
  const text = points.values.map((value, at) => {
    const minutes = axis === "minutes" ? `, ${points.minutes[at].toFixed(2)} min` : "";
    return value === null ? "" : `${name}<br>${describe(`step ${grouped(Math.round(points.steps[at]))}${minutes}`, value, at)}`;
  });
  return { name, x: points[axis], y: points.values, text, hoverinfo: "text" };
}

function lineTraces(chart, line, axis) {
  const style = styleOf(chart, line.key, line.run);
  const name = plain(isSweep ? `${data.runs[line.run]} ${line.key}` : line.key);
  const isSparse = line.values.length < (line.isValidation ? 60 : 3);
  const isSmoothed = state.smoothing > 0 && !isSparse;
  const traces = [{
    ...traceOf(name, line, axis, (place, value) => `${place}: ${figureOf(value, 6)}, as stored`),
    mode: isSparse ? "lines+markers" : "lines",
    line: isSmoothed ? { ...style, width: 1 } : style,
    marker: { color: style.color, size: 5 },
    opacity: isSmoothed ? 0.2 : 1,
  }];
  if (isSmoothed) {
    const means = smoothed(line, state.smoothing);
    const describe = (place, value, at) => `around ${place}: ${figureOf(value, 4)}, the mean of ${grouped(means.counts[at])} reports`;
    traces.push({ ...traceOf(name, means, axis, describe), name: `${name}, smoothed`, mode: "lines", line: style });
  }
  if (line.best) {
    traces.push({
      ...traceOf(name, line.best, axis, (place, value) => `${place}: ${figureOf(value, 6)}, the best`),
      name: "best",
      mode: "markers",
      marker: { color: style.color, size: 15, symbol: "star", line: { color: themeColour("card"), width: 1 } },
    });
  }
  return traces;
}

function whyEmpty(chart, lines, values) {
  if (values.length) return "";
  if (!state.chosen.some(Boolean)) return "No run is ticked.";
  if (lines.length) return "None of its values is finite.";
  return chart.lines.some((line) => isShown(line.run)) ? "Its lines are switched off, above." : "None of the ticked runs has this.";
}

// Each of the next three adds to `remarks` whatever it leaves out.

function linesToDraw(chart, remarks) {
  const wanted = chart.lines.filter((line) => isShown(line.run) && !state.hiddenKeys.includes(line.key));
  const timed = wanted.filter((line) => line.minutes);
  const wantsMinutes = chart.isSampled || state.axis === "minutes";
  const axis = wantsMinutes && timed.length ? "minutes" : "steps";
  const lines = axis === "minutes" ? timed : wanted;
  if (wantsMinutes && timed.length < wanted.length) {
    remarks.push(timed.length ? "Runs without times are left out." : "There are no times, so this is by step.");
  }
  const thinned = lines.find((line) => line.stored);
  if (thinned) remarks.push(`Thinned to the lows and highs of ${grouped(thinned.stored)} reports.`);
  // Validations lie on top, and of each kind the leader's.
  return { lines: lines.sort((a, b) => a.isValidation - b.isValidation || b.run - a.run), axis };
}

function chooseScale(chart, values, remarks) {
  if (!state.log || chart.isLinear || !values.length) return "linear";
  const positive = values.filter((value) => value > 0).length;
  if (!positive) remarks.push("No value is above 0, so the scale is linear.");
  else if (positive < values.length) remarks.push("Values of 0 or less are not on a log scale.");
  return positive ? "log" : "linear";
}

function usualRange(chart, lines, values, remarks) {
  const [low, high] = [lowest(values), highest(values)];
  if (low === high && low) return [0.5 * low, 1.5 * low].sort((a, b) => a - b);
  const starts = lines.map((line) => line.values.find((value) => value > 0)).filter(Boolean);
  const start = highest(starts.filter((each) => each <= 100 * lowest(starts)));
  if (!chart.shouldFall || !(high > OUTLIER * start && start > 0) || state.unclipped.includes(chart.title)) return null;
  const top = 1.1 * highest(values.filter((value) => value <= OUTLIER * start));
  remarks.push(`Values up to ${high.toPrecision(3)} are above the chart.`);
  remarks.isClipped = true;
  return [low > 0 ? 0.8 * low : low, top];
}

function axisLayout(scale, range, values) {
  const isLog = scale === "log";
  const fits = range && !(isLog && range[1] <= 0);
  const [low, high] = fits ? range : [lowest(values), highest(values)];
  const bounds = [isLog && low <= 0 ? lowest(values) : low, high];
  const decades = Math.log10(bounds[1] / bounds[0]);
  return {
    type: scale,
    ...(fits ? { range: isLog ? bounds.map(Math.log10) : bounds } : { autorange: true }),
    // Plotly would label every digit of a decade, on top of each other.
    ...(isLog && decades > 0.6 ? { dtick: decades < 2.5 ? "D2" : Math.ceil(decades / 6) } : { nticks: 6 }),
    tickformat: isLog || high >= 1e9 || high < 1e-3 ? ".4~g" : ",.6~r",
    gridcolor: themeColour("line"),
    zeroline: false,
    automargin: true,
  };
}

const padded = (values, share) => {
  const margin = share * (highest(values) - lowest(values)) || 0.5;
  return [lowest(values) - margin, highest(values) + margin];
};

// Those in a stretch, and the two beyond its ends, to which the line leads.
function valuesWithin(stretch, line, axis) {
  const isNear = (at) => !stretch || ((line[axis][at + 1] ?? line[axis][at]) >= stretch[0] && (line[axis][at - 1] ?? line[axis][at]) <= stretch[1]);
  return line.values.filter((value, at) => value !== null && isNear(at));
}

function curvePlot(chart, zoom, remarks) {
  const { lines, axis } = linesToDraw(chart, remarks);
  const stretch = stretchOn(axis, zoom, lines);
  const stored = lines.flatMap((line) => valuesWithin(stretch, line, axis));
  const scale = chooseScale(chart, stored, remarks);
  const values = scale === "log" ? stored.filter((value) => value > 0) : stored;
  const places = lines.flatMap((line) => line[axis]);
  const wholeRange = places.length ? padded(places, 0.02) : [0, 1];
  const isShort = axis === "steps" && highest(stretch ?? places) - lowest(stretch ?? places) < 6;
  const isMissed = !stored.length || (zoom?.y && (highest(values) < zoom.y[0] || lowest(values) > zoom.y[1]));
  const fitted = lowest(values) < highest(values) ? [lowest(values), highest(values)] : null;
  const inSight = stretch && fitted && (scale === "log" ? [fitted[0] / 1.05, fitted[1] * 1.05] : padded(fitted, 0.06));
  const empty = whyEmpty(chart, lines, lines.flatMap((line) => valuesWithin(null, line, axis)));
  return {
    axis,
    wholeRange,
    empty: empty || (isMissed ? "Nothing is in this stretch. Reset the zoom." : ""),
    traces: lines.flatMap((line) => lineTraces(chart, line, axis)),
    xaxis: { ...axisLayout("linear", stretch ?? wholeRange, places), ...(isShort && { dtick: 1 }), tickformat: ",.9~r", title: { text: axis, standoff: 4 } },
    yaxis: axisLayout(scale, zoom?.y ?? usualRange(chart, lines, values, remarks) ?? inSight, values),
  };
}

function resultPlot(chart, zoom, remarks) {
  const results = [...chart.results].sort((a, b) => isShown(a.run) - isShown(b.run) || b.run - a.run);
  const isNumeric = results.every((each) => typeof each.x === "number");
  const x = results.map((each) => (isNumeric ? each.x : plain(each.x)));
  const y = results.map((each) => each.y);
  const isWide = isNumeric && lowest(x) > 0 && highest(x) >= 10 * lowest(x);
  const scale = chooseScale(chart, y, remarks);
  const wholeRange = isNumeric ? padded(isWide ? x.map(Math.log10) : x, 0.08) : [0, 1];
  const range = zoom?.x ?? wholeRange.map((end) => (isWide ? 10 ** end : end));
  const numeric = () => ({ ...axisLayout(isWide ? "log" : "linear", range, x), ...(isWide && { dtick: 1 }) });
  const trace = {
    x,
    y,
    mode: "markers",
    marker: { size: results.map((each) => (isShown(each.run) ? 10 : 6)), color: results.map((each) => runColour(each.run)), line: { width: 0 } },
    text: results.map((each, at) => `${plain(data.runs[each.run])}<br>${x[at]}: ${figureOf(each.y, 6)}, at step ${grouped(each.step)}`),
    hoverinfo: "text",
  };
  return {
    axis: "setting",
    wholeRange,
    empty: results.some((each) => isWithin(zoom?.x, each.x) && isWithin(zoom?.y, each.y)) ? "" : "Nothing is in this stretch. Reset the zoom.",
    traces: [trace],
    xaxis: isNumeric ? numeric() : { type: "category", automargin: true, fixedrange: true },
    yaxis: axisLayout(scale, zoom?.y, y.filter((value) => scale !== "log" || value > 0)),
  };
}

const plainLayout = () => ({
  paper_bgcolor: "rgba(0,0,0,0)",
  plot_bgcolor: "rgba(0,0,0,0)",
  font: { color: themeColour("muted"), size: 11, family: "-apple-system, system-ui, sans-serif" },
  margin: { l: 10, r: 16, t: 10, b: 10 },
  showlegend: false,
});

function drawChart(figure) {
  const [chart, zoom, element, remarks] = [chartOf(figure), zoomOf(figure), figure.querySelector(".chart"), []];
  const { axis, wholeRange, empty, traces, xaxis, yaxis } = (chart.results ? resultPlot : curvePlot)(chart, zoom, remarks);
  const isNew = !element.data;
  element.dataset.axis = axis;
  element.wholeRange = wholeRange;
  const layout = { ...plainLayout(), xaxis, yaxis, hovermode: "closest", dragmode: "zoom" };
  Plotly.react(element, traces, layout, { responsive: true, displayModeBar: false, doubleClick: false, showTips: false });
  if (isNew) followDrags(figure, element);
  figure.classList.toggle("zoomed", Boolean(zoom));
  figure.querySelector(".empty").textContent = empty;
  figure.querySelector(".remarks span").textContent = remarks.join(" ");
  figure.querySelector(".whole").hidden = !remarks.isClipped;
  for (const button of all(".key", figure)) {
    const { color, dash } = styleOf(chart, button.dataset.key, 0);
    button.setAttribute("aria-pressed", !state.hiddenKeys.includes(button.dataset.key));
    button.firstChild.style.borderTop = `2px ${{ solid: "solid", dot: "dotted" }[dash] ?? "dashed"} ${isSweep ? "" : color}`;
  }
}

// With many runs, drawing takes seconds. Those in sight go first, and the page stays responsive.
const DRAWING_MILLISECONDS = 300;
let nextBatch = null;
let queue = [];

function drawCharts(figures) {
  const distance = (figure) => Math.abs(figure.getBoundingClientRect().top - innerHeight / 3);
  queue = [...new Set([...queue, ...figures])].sort((a, b) => distance(a) - distance(b));
  const drawSome = () => {
    const deadline = performance.now() + DRAWING_MILLISECONDS;
    while (queue.length && performance.now() < deadline) drawChart(queue.shift());
    document.body.setAttribute("aria-busy", queue.length > 0);
    if (queue.length) nextBatch = setTimeout(drawSome);
  };
  clearTimeout(nextBatch);
  drawSome();
}
