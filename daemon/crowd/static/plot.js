// The plot of a series and a forecast, with a handle on each median and on the widest interval's bounds.

import { describeInterval, formatDay, formatNumber, getUpperLevel, isLogarithmic, roundToDigits } from "./forecast.js";

const MARGIN = { left: 46, right: 22, top: 14, bottom: 28 };
const MIN_HANDLE_DISTANCE = 22; // pixels from the median, so that a narrow interval can still be dragged
const WEEK_PIXELS = 42, MIN_WEEK_PIXELS = 28;
const MAX_LOG_WIDTH = 3;
const KEY_PIXELS = { ArrowUp: -3, ArrowDown: 3, PageUp: -20, PageDown: 20 };
const HANDLE_SIDES = { median: 0, upper: 1, lower: -1 };

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function createSvgElement(name, attributes, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  if (text !== undefined) element.textContent = text;
  return element;
}

function listLinearTicks(low, high) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const step = power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= 7);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step + 0);
}

function listLogTicks(low, high) {
  if (high / low < 8) return listLinearTicks(low, high);
  const [first, last] = [low, high].map((bound) => Math.floor(Math.log10(bound)));
  const powers = Array.from({ length: last - first + 1 }, (_, index) => 10 ** (first + index));
  const ticks = powers.flatMap((power) => (last - first > 3 ? [power] : [power, 2 * power, 5 * power]));
  return ticks.filter((tick) => tick >= low && tick <= high);
}

/** Return a vertical scale that encloses `values`, with room to drag beyond them. */
function fitScale(values, { isLog, isNonNegative, top, bottom }) {
  const [transform, invert] = isLog ? [Math.log, Math.exp] : [Number, Number];
  const positions = values.map(transform).filter(Number.isFinite);
  const [min, max] = positions.length ? [Math.min(...positions), Math.max(...positions)] : [0, 1];
  const span = max - min || Math.abs(max) || 1;
  const paddedLow = min - 0.15 * span;
  const low = !isLog && isNonNegative && min >= 0 && paddedLow < 0.2 * max ? 0 : paddedLow;
  const high = max + 0.15 * span;
  const pixelsPerUnit = (bottom - top) / (high - low);
  return {
    ticks: (isLog ? listLogTicks : listLinearTicks)(invert(low), invert(high)),
    toPixel: (value) => (isLog && value <= 0 ? bottom : bottom - (transform(value) - low) * pixelsPerUnit),
    toValue: (pixel) => invert(low + (bottom - pixel) / pixelsPerUnit),
  };
}

export class ForecastPlot {
  #container; #quantiles; #callbacks; #svg; #handles = []; #view; #frame; #drag = null;

  /** `callbacks` has onChange(index, { median } or { width }) and onSelect(index). */
  constructor(container, quantiles, callbacks) {
    this.#container = container;
    this.#quantiles = quantiles;
    this.#callbacks = callbacks;
    this.#svg = container.appendChild(createSvgElement("svg", { role: "img", "aria-label": "The series and your forecast" }));
    new ResizeObserver(() => this.#view && this.draw(this.#view)).observe(container);
  }

  /** `view` has series, forecast, intervals, isLog, isDaily and historyWeeks. */
  draw(view) {
    this.#view = view;
    if (!this.#drag) this.#frame = this.#fitFrame(); // the axes hold still under the pointer
    this.#svg.replaceChildren(...this.#buildAxes(), ...this.#buildForecast(), ...this.#buildObservations());
    this.#positionHandles();
  }

  get #widestInterval() {
    return this.#view.intervals.at(-1) ?? 90;
  }

  #fitFrame() {
    const { series, forecast, isLog, isDaily, historyWeeks } = this.#view;
    const left = MARGIN.left, right = this.#container.clientWidth - MARGIN.right;
    const top = MARGIN.top, bottom = this.#container.clientHeight - MARGIN.bottom;
    const allPoints = isDaily ? series.daily : series.observations;
    const firstTaskDay = series.tasks[0].day, lastDay = series.tasks.at(-1).day;
    const latestDay = Math.min(allPoints.at(-1)?.[0] ?? Infinity, firstTaskDay - 1);
    const recentWeeks = clamp(Math.floor((right - left) / WEEK_PIXELS - (lastDay - latestDay) / 7), 5, 14);
    const points = allPoints.filter(([day]) => day >= latestDay - 7 * (historyWeeks || recentWeeks));
    const firstDay = Math.min(points[0]?.[0] ?? Infinity, firstTaskDay - 7) - 2;
    // A weekly sum is drawn among daily values as its mean.
    const factor = isDaily && series.aggregation === "sum" ? 1 / 7 : 1;
    const bounds = series.tasks.flatMap((_, index) => this.#quantiles.computeInterval(forecast, index, this.#widestInterval));
    const values = [...points.map(([, value]) => value), ...[...bounds, ...forecast.medians].map((value) => value * factor)];
    const scale = fitScale(values, { isLog, isNonNegative: series.is_non_negative, top, bottom });
    // A long history is compressed, so that the horizons stay far enough apart to be dragged.
    const evenX = left + ((latestDay - firstDay) / (lastDay - firstDay)) * (right - left);
    const splitX = Math.min(evenX, right - Math.min((MIN_WEEK_PIXELS * (lastDay - latestDay)) / 7, 0.45 * (right - left)));
    const toX = (day) => day <= latestDay
      ? splitX - ((latestDay - day) / (latestDay - firstDay)) * (splitX - left)
      : splitX + ((day - latestDay) / (lastDay - latestDay)) * (right - splitX);
    const toY = (value) => clamp(scale.toPixel(value * factor), top, bottom);
    return { left, right, top, bottom, points, firstDay, lastDay, latestDay, factor, scale, toX, toY };
  }

  #buildAxes() {
    const { left, right, top, bottom, firstDay, lastDay, latestDay, scale, toX } = this.#frame;
    const end = right + MARGIN.right, x = toX(latestDay);
    const elements = [createSvgElement("rect", { class: "future", x, y: top, width: Math.max(end - x, 0), height: bottom - top })];
    for (const tick of scale.ticks) {
      const y = scale.toPixel(tick);
      const label = tick.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 4 });
      elements.push(
        createSvgElement("line", { class: "grid", x1: left, x2: end, y1: y, y2: y }),
        createSvgElement("text", { class: "y", x: left - 8, y }, label.replace("-", "−")),
      );
    }
    const options = lastDay - firstDay > 330 ? { year: "2-digit" } : {}, labelWidth = options.year ? 76 : 56;
    for (let day = lastDay, previousX = Infinity; day > firstDay; day -= 7) {
      if (previousX - toX(day) < labelWidth) continue;
      previousX = Math.min(toX(day), end - labelWidth / 2 + 8);
      elements.push(createSvgElement("text", { class: "x", x: previousX, y: bottom + 20 }, formatDay(day, options)));
    }
    return elements;
  }

  #buildObservations() {
    const { points, scale, toX } = this.#frame;
    const coordinates = points.map(([day, value]) => [toX(day), scale.toPixel(value)]);
    const radius = points.length > 30 ? 2 : 3.5;
    const dots = points.map(([day, value], index) => {
      const [cx, cy] = coordinates[index];
      const dot = createSvgElement("circle", { class: "dot foreground", cx, cy, r: index === points.length - 1 ? 4.5 : radius });
      dot.append(createSvgElement("title", {}, `${formatDay(day, { year: "numeric" })}: ${formatNumber(value, 7)}`));
      return dot;
    });
    return [createSvgElement("polyline", { class: "line thin foreground", points: coordinates.join(" ") }), ...dots];
  }

  #buildForecast() {
    const { series, forecast, intervals, isDaily } = this.#view, { toX, toY } = this.#frame;
    const latest = series.observations.findLast(([day]) => day < series.tasks[0].day);
    const origin = latest && !isDaily ? [[toX(latest[0]), toY(latest[1])]] : [];
    const listPoints = (level) => series.tasks.map(({ day }, index) =>
      [toX(day), toY(this.#quantiles.computeQuantile(forecast, index, level))]);
    const bands = intervals.map((percent) => {
      const level = getUpperLevel(percent);
      const points = [...origin, ...listPoints(level), ...listPoints(1 - level).reverse()].join(" ");
      return createSvgElement("polygon", { class: "band first", "data-percent": percent, points });
    });
    const medians = listPoints(0.5);
    const stems = medians.map(([x], index) =>
      createSvgElement("line", { class: "stem", x1: x, x2: x, y1: this.#getHandleY(index, 1), y2: this.#getHandleY(index, -1) }));
    return [
      ...bands,
      ...stems,
      createSvgElement("polyline", { class: "line first connector", points: [...origin, medians[0]].join(" ") }),
      createSvgElement("polyline", { class: "line first", points: medians.join(" ") }),
    ];
  }

  #getLevel(side) {
    return 0.5 + side * (getUpperLevel(this.#widestInterval) - 0.5);
  }

  #getValue(index, side) {
    return this.#quantiles.computeQuantile(this.#view.forecast, index, this.#getLevel(side));
  }

  #getHandleY(index, side) {
    const medianY = this.#frame.toY(this.#getValue(index, 0));
    return medianY - side * Math.max(Math.abs(this.#frame.toY(this.#getValue(index, side)) - medianY), MIN_HANDLE_DISTANCE);
  }

  #positionHandles() {
    const { series, forecast } = this.#view;
    if (this.#handles.length !== 3 * series.tasks.length) {
      for (const { element } of this.#handles) element.remove();
      this.#handles = series.tasks.flatMap((_, index) => Object.keys(HANDLE_SIDES).map((role) => this.#createHandle(index, role)));
    }
    const [first, second] = series.tasks.map(({ day }) => this.#frame.toX(day));
    const spacing = second - first || 44;
    for (const { element, index, side } of this.#handles) {
      const { day } = series.tasks[index], percent = this.#widestInterval;
      element.style.left = `${this.#frame.toX(day)}px`;
      element.style.setProperty("--spacing", `${spacing}px`);
      element.style.top = `${this.#getHandleY(index, side)}px`;
      element.ariaLabel = `${["Lower bound", "Median", "Upper bound"][side + 1]} for ${formatDay(day)}`;
      element.ariaValueNow = this.#getValue(index, side);
      const words = describeInterval(this.#quantiles.computeInterval(forecast, index, percent), percent);
      element.ariaValueText = `Median ${formatNumber(forecast.medians[index], 4)}, ${words}`;
    }
  }

  #createHandle(index, role) {
    const element = this.#container.appendChild(document.createElement("div")), side = HANDLE_SIDES[role];
    Object.assign(element, { className: `handle ${role}`, role: "slider", ariaOrientation: "vertical", tabIndex: side < 0 ? -1 : 0 });
    const getPixel = () => this.#frame.scale.toPixel(this.#getValue(index, side) * this.#frame.factor);
    element.onfocus = () => this.#callbacks.onSelect(index);
    element.onpointerdown = (event) => {
      element.setPointerCapture(event.pointerId);
      this.#drag = { element, offset: getPixel() - event.pageY };
      this.#callbacks.onSelect(index);
    };
    element.onpointermove = (event) => {
      if (this.#drag?.element === element) this.#moveHandle(index, side, this.#drag.offset + event.pageY);
    };
    element.onpointerup = element.onpointercancel = () => {
      this.#drag = null;
      this.draw(this.#view);
    };
    element.onkeydown = (event) => {
      const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (direction) this.#handles.find((other) => other.index === index + direction && other.side === side)?.element.focus();
      else if (event.key in KEY_PIXELS) this.#moveHandle(index, side, getPixel() + KEY_PIXELS[event.key]);
      else return;
      event.preventDefault();
    };
    return { element, index, side };
  }

  #moveHandle(index, side, pixel) {
    const { forecast, series } = this.#view, { scale, factor } = this.#frame;
    const toValue = (position) => scale.toValue(position) / factor;
    const isPositive = isLogarithmic(forecast.distribution);
    if (side === 0) {
      // A value is rounded to the power of ten below one pixel, so that it stays a number one would type.
      const unit = 10 ** Math.floor(Math.log10(toValue(pixel - 1) - toValue(pixel)));
      const minimum = isPositive ? unit : series.is_non_negative ? 0 : -Infinity;
      const median = roundToDigits(Math.max(Math.round(toValue(pixel) / unit) * unit, minimum), 12);
      if (Number.isFinite(median)) this.#callbacks.onChange(index, { median });
      return;
    }
    const medianPixel = scale.toPixel(forecast.medians[index] * factor);
    const value = toValue(side > 0 ? Math.min(pixel, medianPixel - 1) : Math.max(pixel, medianPixel + 1));
    const width = this.#quantiles.solveWidth(forecast, index, this.#getLevel(side), value);
    if (width > 0) this.#callbacks.onChange(index, { width: roundToDigits(isPositive ? Math.min(width, MAX_LOG_WIDTH) : width, 3) });
  }
}
