// Smoothing by a centered moving average. A downsampled line comes with the means of its bins,
// and those are smoothed instead, since its own points are only the extremes.

const MAX_WINDOW_SHARE = 0.3; // The window's share of a line, at full smoothing.

// Returns a line's moving average, and how many values each mean covers. `amount` is from 0 to 1.
function smoothLine(line, amount) {
  const source = line.means ?? line;
  const points = source.values.map((_, index) => index).filter((index) => source.values[index] !== null);
  const radius = Math.ceil((amount ** 2 * MAX_WINDOW_SHARE * points.length) / 2);
  const windows = points.map((_, index) => points.slice(Math.max(index - radius, 0), index + radius + 1));
  // Each window is summed separately. A running sum would keep the rounding error of a value like 1e19.
  const sums = (valueAt) => windows.map((indices) => indices.reduce((sum, index) => sum + valueAt(index) * (source.counts?.[index] ?? 1), 0));
  const counts = sums(() => 1);
  const means = (column) => column && sums((index) => column[index]).map((sum, index) => sum / counts[index]);
  return { steps: means(source.steps), minutes: means(source.minutes), values: means(source.values), counts };
}
