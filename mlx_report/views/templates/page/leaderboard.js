// The verdict's picture: a row for each run and control, with the leader's value as a line.

function pointTraces(point, row) {
  const color = point.run === null ? themeColour("muted") : runColour(point.run);
  const mark = (x, marker) => ({ x, y: x.map(() => row), mode: "markers", marker: { color, ...marker } });
  const bar = point.interval && { x: point.interval, y: [row, row], mode: "lines", line: { color, width: 4 }, opacity: 0.45 };
  const seeds = mark(point.seeds, { size: 9, symbol: "line-ns-open", line: { width: 2 } });
  const own = { ...mark([point.value], { size: 11, symbol: point.run === null ? "diamond" : "circle" }), name: plain(point.name) };
  return [bar, seeds, own].filter(Boolean);
}

function drawStandings() {
  all("#standings .axis").forEach((element, index) => {
    const { points, is_a_share: isShare } = data.standings[index];
    const values = points.flatMap((point) => [point.value, ...(point.interval ?? []), ...point.seeds]);
    const margin = 0.04 * (highest(values) - lowest(values)) || 0.1;
    const letters = Math.floor(element.clientWidth / 7);
    const label = (point, row) => {
      const room = Math.max(letters - point.words.length, 12);
      const name = point.name.length > room ? `${point.name.slice(0, room - 1)}…` : point.name;
      return {
        text: `${plain(name)}  <b>${plain(point.words)}</b>`,
        font: { size: 12, color: themeColour("ink") },
        bgcolor: themeColour("card"),
        ...{ xref: "paper", x: 0, xanchor: "left", y: row, yanchor: "bottom", yshift: 6, borderpad: 0, showarrow: false },
      };
    };
    const layout = {
      ...plainLayout(),
      xaxis: { ...axisLayout("linear", [lowest(values) - margin, highest(values) + margin], values), showgrid: false, ticks: "outside", ...(isShare && { tickformat: ".1~%" }) },
      yaxis: { visible: false, range: [points.length - 0.7, -0.75] },
      annotations: points.map(label),
      shapes: [{ type: "line", x0: points[0].value, x1: points[0].value, yref: "paper", y0: 0, y1: 1, line: { color: runColour(points[0].run), width: 1, dash: "dot" } }],
    };
    Plotly.react(element, points.flatMap(pointTraces), layout, { responsive: true, staticPlot: true });
  });
}
