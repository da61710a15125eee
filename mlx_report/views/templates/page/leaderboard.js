// The leaderboard plot: a row for each run and baseline, with a vertical line at the leader's value.

// Builds the traces of one row: its error bar, a tick for each seed, and its value.
function buildPointTraces(point, row) {
  const color = point.run === null ? themeColor("muted") : runColor(point.run);
  const mark = (x, marker) => ({ x, y: x.map(() => row), mode: "markers", marker: { color, ...marker } });
  const bar = point.interval && { x: point.interval, y: [row, row], mode: "lines", line: { color, width: 4 }, opacity: 0.45 };
  const seeds = mark(point.seeds, { size: 9, symbol: "line-ns-open", line: { width: 2 } });
  const dot = { ...mark([point.value], { size: 11, symbol: point.run === null ? "diamond" : "circle" }), name: escapeForPlotly(point.name) };
  return [bar, seeds, dot].filter(Boolean);
}

// Draws each axis of the leaderboard.
function drawLeaderboard() {
  all("#standings .axis").forEach((element, index) => {
    const { points, is_a_share: isShare } = data.standings[index];
    const values = points.flatMap((point) => [point.value, ...(point.interval ?? []), ...point.seeds]);
    const margin = 0.04 * (maxOf(values) - minOf(values)) || 0.1;
    const maxCharacters = Math.floor(element.clientWidth / 7);
    const label = (point, row) => {
      const maxNameLength = Math.max(maxCharacters - point.words.length, 12);
      const name = point.name.length > maxNameLength ? `${point.name.slice(0, maxNameLength - 1)}…` : point.name;
      return {
        text: `${escapeForPlotly(name)}  <b>${escapeForPlotly(point.words)}</b>`,
        font: { size: 12, color: themeColor("ink") },
        bgcolor: themeColor("card"),
        ...{ xref: "paper", x: 0, xanchor: "left", y: row, yanchor: "bottom", yshift: 6, borderpad: 0, showarrow: false },
      };
    };
    const layout = {
      ...baseLayout(),
      xaxis: { ...buildAxisLayout("linear", [minOf(values) - margin, maxOf(values) + margin], values), showgrid: false, ticks: "outside", ...(isShare && { tickformat: ".1~%" }) },
      yaxis: { visible: false, range: [points.length - 0.7, -0.75] },
      annotations: points.map(label),
      shapes: [{ type: "line", x0: points[0].value, x1: points[0].value, yref: "paper", y0: 0, y1: 1, line: { color: runColor(points[0].run), width: 1, dash: "dot" } }],
    };
    Plotly.react(element, points.flatMap(buildPointTraces), layout, { responsive: true, staticPlot: true });
  });
}
