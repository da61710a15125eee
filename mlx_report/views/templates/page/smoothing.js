// A centred moving average of the stored values. A thinned line comes with the means of its
// stretches, since its own points are only the lows and highs.

const WIDEST_WINDOW = 0.3; // of a line, at full smoothing

function smoothed(line, amount) {
  const source = line.means ?? line;
  const points = source.values.map((_, at) => at).filter((at) => source.values[at] !== null);
  const reach = Math.ceil((amount ** 2 * WIDEST_WINDOW * points.length) / 2);
  const windows = points.map((_, at) => points.slice(Math.max(at - reach, 0), at + reach + 1));
  // Each window is summed anew. A running sum would carry a value of 1e19 along as error.
  const sums = (valueAt) => windows.map((each) => each.reduce((sum, at) => sum + valueAt(at) * (source.counts?.[at] ?? 1), 0));
  const counts = sums(() => 1);
  const means = (column) => column && sums((at) => column[at]).map((sum, at) => sum / counts[at]);
  return { steps: means(source.steps), minutes: means(source.minutes), values: means(source.values), counts };
}
