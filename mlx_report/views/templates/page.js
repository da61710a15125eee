"use strict";

const root = document.documentElement;
const control = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(root).getPropertyValue(`--${name}`).trim();
const STROKES = ["solid", "dot", "dash", "dashdot"];
// Plotly reads a few HTML tags in names, and fills in templates that start with a percent sign.
const plain = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

const charts = [...document.querySelectorAll(".chart")].map((element) => ({
  element,
  ...JSON.parse(element.nextElementSibling.textContent),
}));

// An exponential average without the pull towards zero at its start. Gaps stay gaps.
function smooth(values, weight) {
  let sum = 0;
  let mass = 0;
  return values.map((value) => {
    if (value === null) return null;
    sum = sum * weight + value;
    mass = mass * weight + 1;
    return sum / mass;
  });
}

function lineTraces(line, byTime) {
  const x = byTime ? line.minutes : line.steps;
  if (x === null) return [];
  const color = colour(`c${line.colour % 8}`);
  const weight = line.validation ? 0 : Number(control("smoothing").value);
  const base = { x, name: plain(line.name), legendgroup: plain(line.name), mode: "lines" };
  const extra = { ...base, showlegend: false };
  const traces = [];
  if (weight) {
    traces.push({ ...extra, y: line.values, opacity: 0.2, hoverinfo: "skip", line: { color, width: 1 } });
  }
  traces.push({
    ...base,
    y: weight ? smooth(line.values, weight) : line.values,
    mode: x.length < 3 || (line.validation && x.length < 60) ? "lines+markers" : "lines",
    line: { color, width: line.stroke ? 1.2 : 2, dash: STROKES[line.stroke % STROKES.length] },
    marker: { color, size: 5 },
  });
  if (line.best) {
    traces.push({
      ...extra,
      name: "best",
      x: [byTime ? line.best.minute : line.best.step],
      y: [line.best.value],
      mode: "markers",
      marker: { color, size: 15, symbol: "star", line: { color: colour("card"), width: 1 } },
    });
  }
  return traces;
}

function barTrace({ edges, counts }) {
  return {
    type: "bar",
    x: counts.map((_, index) => (edges[index] + edges[index + 1]) / 2),
    y: counts,
    marker: { color: colour("c0") },
  };
}

// The highest value over the lowest; 0 where a log scale cannot show them all.
function span(chart) {
  const values = (chart.lines ?? []).flatMap((line) => line.values).filter((value) => value !== null);
  const lowest = values.reduce((a, b) => Math.min(a, b), Infinity);
  return lowest > 0 ? values.reduce((a, b) => Math.max(a, b), 0) / lowest : 0;
}

function draw(chart) {
  const byTime = chart.sampled || control("axis").value === "minutes";
  const scale = control("log").checked && !chart.linear && span(chart) > 2 ? "log" : "linear";
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: true, exponentformat: "e" };
  const unit = chart.lines ? (byTime ? "minutes" : "step") : "value";
  const lines = chart.sweep ? [...chart.lines].reverse() : chart.lines; // The winner lies on top.
  const traces = lines ? lines.flatMap((line) => lineTraces(line, byTime)) : [barTrace(chart)];
  const layout = {
    uirevision: `${unit} ${scale}`, // Keeps the zoom until an axis changes its meaning.
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: colour("muted"), size: 11, family: "-apple-system, system-ui, sans-serif" },
    margin: { l: 10, r: 10, t: 10, b: 10 },
    xaxis: { ...axis, title: { text: unit, standoff: 4 } },
    yaxis: { ...axis, type: scale, minorloglabels: "complete" },
    showlegend: chart.sweep ? chart.title === "loss" && lines.length <= 16 : chart.keys > 1,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: chart.sweep ? "reversed" : "normal" },
    hovermode: "closest",
    hoverlabel: { namelength: 60 },
    // On a touch screen a drag has to scroll the page, so zooming is behind the toolbar.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    bargap: 0.05,
  };
  const buttons = [["zoom2d", "resetScale2d", "toImage"]];
  Plotly.react(chart.element, traces, layout, { responsive: true, displaylogo: false, modeBarButtons: buttons });
}

const drawAll = () => charts.forEach(draw);

function setDark(dark) {
  root.classList.toggle("dark", dark);
  drawAll();
}

const preference = matchMedia("(prefers-color-scheme: dark)");
preference.addEventListener("change", () => setDark(preference.matches));
control("theme").addEventListener("click", () => setDark(!root.classList.contains("dark")));
control("controls")?.addEventListener("change", drawAll);
// One run that blew up would flatten all the others.
if (charts.some((chart) => chart.title === "loss" && span(chart) > 50)) control("log").checked = true;
setDark(preference.matches);
