// The colors of the theme, and of the runs.

const themeColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Converts a color such as "#2563eb" to Oklab, in which distance is how different colors look.
function toOklab(hex) {
  const channels = [1, 3, 5].map((start) => parseInt(hex.slice(start, start + 2), 16) / 255);
  const linear = channels.map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
  const multiply = (matrix, vector) => matrix.map((row) => row.reduce((sum, weight, index) => sum + weight * vector[index], 0));
  const cones = multiply([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.63]], linear);
  return multiply([[0.2105, 0.7936, -0.0041], [1.978, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]], cones.map(Math.cbrt));
}

// Yields the theme's palette, and then each time the color that is furthest from all before it.
function* generateColors() {
  const [darkest, lightest] = isDark() ? [0.52, 0.92] : [0.36, 0.8];
  const levels = [..."02468acf"].map((digit) => digit + digit);
  const grid = levels.flatMap((red) => levels.flatMap((green) => levels.map((blue) => `#${red}${green}${blue}`)));
  const candidates = grid.map((hex) => ({ hex, lab: toOklab(hex), distance: Infinity })).filter(({ lab }) => darkest <= lab[0] && lab[0] <= lightest);
  const take = (hex) => {
    const lab = toOklab(hex);
    for (const other of candidates) other.distance = Math.min(other.distance, Math.hypot(...lab.map((value, axis) => value - other.lab[axis])));
    return hex;
  };
  take(themeColor("faint")); // the color of the runs that are not selected
  for (let index = 0; index < PALETTE_SIZE; index++) yield take(themeColor(`c${index}`));
  for (let index = 0; ; index++) {
    const furthest = candidates.reduce((a, b) => (b.distance > a.distance ? b : a));
    yield take(furthest.distance ? furthest.hex : candidates[index % candidates.length].hex);
  }
}

const palettes = {}; // by whether the theme is dark

function seriesColor(index) {
  const { colors, source } = (palettes[isDark()] ??= { colors: [], source: generateColors() });
  while (colors.length <= index) colors.push(source.next().value);
  return colors[index];
}

const runColor = (run) => (isShown(run) ? seriesColor(state.chosen.indexOf(data.runs[run])) : themeColor("faint"));
