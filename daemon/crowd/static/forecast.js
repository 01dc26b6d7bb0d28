// A forecast is { distribution, medians, widths }, with an element for each horizon.
// The server sends each distribution's quantiles for a width of 1, so those drawn are those that it stores.

export const DAY_MILLISECONDS = 86_400_000;

export const isLogarithmic = (distribution) => distribution === "lognormal" || distribution === "log_t";

export const roundToDigits = (value, digits) => Number(value.toPrecision(digits));

/** Return the level of the upper bound of the central interval of `percent`. */
export const getUpperLevel = (percent) => 0.5 + percent / 200;

export class QuantileTable {
  constructor({ levels, standard_quantiles }) {
    this.levels = levels;
    this.standardQuantiles = standard_quantiles;
  }

  getOffset(distribution, level) {
    return this.standardQuantiles[distribution][this.levels.findIndex((other) => Math.abs(other - level) < 1e-9)];
  }

  computeQuantile({ distribution, medians, widths }, index, level) {
    const offset = widths[index] * this.getOffset(distribution, level);
    return isLogarithmic(distribution) ? medians[index] * Math.exp(offset) : medians[index] + offset;
  }

  computeInterval(forecast, index, percent) {
    const level = getUpperLevel(percent);
    return [1 - level, level].map((bound) => this.computeQuantile(forecast, index, bound));
  }

  /** Return the width that puts the quantile at `level` on `value`. It is not positive if there is none. */
  solveWidth({ distribution, medians }, index, level, value) {
    const distance = isLogarithmic(distribution) ? Math.log(value / medians[index]) : value - medians[index];
    return distance / this.getOffset(distribution, level);
  }
}

/** Return `forecast` under `distribution`, with about the same spread. */
export function convertDistribution(forecast, distribution, fallback) {
  if (isLogarithmic(distribution) === isLogarithmic(forecast.distribution)) return { ...forecast, distribution };
  const medians = forecast.medians.map((median, index) =>
    median > 0 || !isLogarithmic(distribution) ? median : fallback.medians[index]);
  const widths = forecast.widths.map((width, index) =>
    roundToDigits(isLogarithmic(distribution) ? Math.min(width / medians[index], 3) : width * medians[index], 3));
  return { distribution, medians, widths };
}

export function formatNumber(value, digits = 3) {
  return value.toLocaleString("en-US", { maximumSignificantDigits: digits }).replace("-", "−");
}

export function formatDay(day, options = {}) {
  const date = new Date(day * DAY_MILLISECONDS);
  return date.toLocaleDateString("en-GB", { day: "numeric", month: "short", timeZone: "UTC", ...options });
}

/** Return words such as "90% between 120,000 and 150,000", with enough digits to tell the bounds apart. */
export function describeInterval([low, high], percent) {
  const extraDigits = Math.floor(Math.log10(Math.max(Math.abs(low), Math.abs(high)) / (high - low)));
  const digits = 3 + Math.min(Math.max(extraDigits || 0, 0), 9);
  return `${percent}% between ${formatNumber(low, digits)} and ${formatNumber(high, digits)}`;
}

/** Parse typed text, or return NaN. A comma separates thousands in "12,000", and is the point in "0,25". */
export function parseNumber(text) {
  const compact = text.replaceAll(/\s/g, "").replace("−", "-");
  const hasThousands = /^-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$/.test(compact);
  const plain = hasThousands ? compact.replaceAll(",", "") : compact.replace(",", ".");
  return /^-?(\d+\.?\d*|\.\d+)(e-?\d+)?$/i.test(plain) ? Number(plain) : NaN;
}
