// The entry page. It loads the round once, keeps drafts in localStorage, and makes a request only to submit.

import {
  QuantileTable, convertDistribution, describeInterval, formatDay, formatNumber, isLogarithmic, parseNumber, roundToDigits,
} from "./forecast.js";
import { ForecastPlot } from "./plot.js";

const AGGREGATION_NAMES = { sum: "weekly total", mean: "weekly mean", last: "each Saturday" };
const MAX_MAGNITUDE = 1e15;
const REQUEST_TIMEOUT_MILLISECONDS = 30_000;

const getElement = (id) => document.getElementById(id);
const selectFields = ({ distribution, medians, widths }) => ({ distribution, medians: [...medians], widths: [...widths] });
const formatTime = (time) => new Date(time).toLocaleString("en-GB", {
  weekday: "short", day: "numeric", month: "short", hour: "2-digit", minute: "2-digit", timeZoneName: "short",
});

function formatDuration(milliseconds) {
  const minutes = Math.ceil(milliseconds / 60_000);
  if (minutes < 120) return `${minutes} min`;
  return minutes < 48 * 60 ? `${Math.floor(minutes / 60)} hours` : `${Math.floor(minutes / 1440)} days`;
}

/** JSON values in localStorage, under one prefix. Without storage, they last until the page is closed. */
class LocalStore {
  #prefix; #fallback = new Map();

  constructor(prefix) {
    this.#prefix = prefix;
  }

  get(key) {
    try {
      return this.#fallback.has(key) ? this.#fallback.get(key) : JSON.parse(localStorage.getItem(this.#prefix + key));
    } catch {
      return null;
    }
  }

  set(key, value) {
    try {
      if (value === null) localStorage.removeItem(this.#prefix + key);
      else localStorage.setItem(this.#prefix + key, JSON.stringify(value));
    } catch {
      this.#fallback.set(key, value);
    }
  }
}

class EntryPage {
  constructor(round) {
    this.round = round;
    this.clockOffset = Date.parse(round.now) - Date.now();
    this.quantiles = new QuantileTable(round);
    this.store = new LocalStore(`${location.pathname} ${round.participant} `);
    this.preferences = { intervals: [50, 90], isLog: false, historyWeeks: 0, ...this.store.get("preferences") };
    this.isDaily = false;
    this.plot = new ForecastPlot(getElement("plot"), this.quantiles, {
      onChange: (index, change) => this.editHorizon(index, change),
      onSelect: (index) => this.selectHorizon(index),
    });
    this.attachListeners();
    getElement("entry").hidden = false;
    const visited = this.store.get("visited");
    const lastVisited = round.series.find(({ id }) => visited?.round === round.round && id === visited.series);
    this.showSeries(lastVisited ?? round.series.find((series) => !this.isFinished(series)) ?? round.series[0]);
    setInterval(() => this.renderProgress(), 15_000);
  }

  attachListeners() {
    const setPreference = (change) => {
      this.store.set("preferences", Object.assign(this.preferences, change));
      this.render();
    };
    const checkboxes = [...getElement("intervals").querySelectorAll("input")];
    for (const checkbox of checkboxes) checkbox.checked = this.preferences.intervals.includes(Number(checkbox.value));
    getElement("intervals").onchange = () =>
      setPreference({ intervals: checkboxes.filter(({ checked }) => checked).map(({ value }) => Number(value)) });
    Object.assign(getElement("log-scale"), { checked: this.preferences.isLog, onchange: ({ target }) => setPreference({ isLog: target.checked }) });
    Object.assign(getElement("history"), { value: this.preferences.historyWeeks, onchange: ({ target }) => setPreference({ historyWeeks: Number(target.value) }) });
    getElement("views").onchange = ({ target }) => {
      this.isDaily = target.value === "daily";
      this.render();
    };
    getElement("series").append(...this.round.series.map(() => new Option()));
    getElement("series").onchange = ({ target }) => this.showSeries(this.round.series[target.selectedIndex]);
    getElement("next").onclick = () => this.showSeries(this.findNextUnfinished());
    getElement("distribution").onchange = ({ target }) => {
      const distribution = target.value === "heavy" ? (this.series.is_non_negative ? "log_t" : "t") : target.value;
      this.setForecast(convertDistribution(this.forecast, distribution, this.getBaseline()));
      this.fillInputs();
    };
    getElement("reset").onclick = () => {
      this.store.set(`draft ${this.series.id}`, null);
      this.showSeries(this.series);
    };
    getElement("forecast").onsubmit = (event) => {
      event.preventDefault();
      this.submit();
    };
  }

  getBaseline() {
    const { distribution, medians, widths } = this.series.baseline;
    return { distribution, medians: medians.map((value) => roundToDigits(value, 4)), widths: widths.map((value) => roundToDigits(value, 3)) };
  }

  /** Return the series' unsubmitted changes in this round, or null. */
  getDraft(series) {
    const draft = this.store.get(`draft ${series.id}`);
    if (draft?.round !== this.round.round || draft.medians.length !== series.tasks.length) return null;
    const isSubmitted = series.submitted && JSON.stringify(selectFields(series.submitted)) === JSON.stringify(selectFields(draft));
    return isSubmitted ? null : draft;
  }

  isFinished(series) {
    return Boolean(series.submitted) && !this.getDraft(series);
  }

  findNextUnfinished() {
    const { series } = this.round, index = series.indexOf(this.series);
    return [...series.slice(index + 1), ...series.slice(0, index)].find((other) => !this.isFinished(other));
  }

  showSeries(series) {
    this.series = series;
    this.forecast = selectFields(this.getDraft(series) ?? series.submitted ?? this.getBaseline());
    this.store.set("visited", { round: this.round.round, series: series.id });
    const latest = series.observations.at(-1), latestDaily = series.daily.at(-1);
    const measure = series.aggregation ? `${series.target}, ${AGGREGATION_NAMES[series.aggregation]}` : series.target;
    getElement("location").textContent = series.location_name;
    getElement("description").textContent = `${measure[0].toUpperCase()}${measure.slice(1)}. ` + (latest
      ? `Latest: ${formatNumber(latest[1], latest[1] >= 1000 ? Math.floor(Math.log10(latest[1])) + 1 : 4)} on ${formatDay(latest[0], { year: "numeric" })}`
      : "No data yet") + (latestDaily?.[0] > latest?.[0] ? `; daily data to ${formatDay(latestDaily[0])}.` : ".");
    getElement("views").hidden = !latestDaily;
    getElement("log-option").hidden = getElement("distribution").options[0].disabled = !series.is_non_negative;
    this.rows = series.tasks.map((task, index) => this.createHorizonRow(task, index));
    getElement("horizons").replaceChildren(...this.rows);
    this.activeIndex = 0;
    this.showMessage("");
    this.fillInputs();
    this.render();
  }

  createHorizonRow({ day }, index) {
    const row = getElement("horizon-template").content.firstElementChild.cloneNode(true);
    row.querySelector("legend").textContent = formatDay(day, { weekday: "short", month: "long" });
    row.addEventListener("focusin", () => this.selectHorizon(index));
    row.oninput = ({ target }) => {
      const value = parseNumber(target.value), field = `${target.name}s`;
      const forecast = { ...this.forecast, [field]: this.forecast[field].with(index, value) };
      const mayBeNegative = target.name === "median" && !isLogarithmic(forecast.distribution);
      const isBounded = this.quantiles.computeInterval(forecast, index, 98).every((bound) => Math.abs(bound) <= MAX_MAGNITUDE);
      const isValid = isBounded && (mayBeNegative || value > 0);
      target.ariaInvalid = String(!isValid);
      target.dataset.error = Number.isNaN(value) ? "must be a number" : isBounded ? "must be above 0" : "is too large";
      this.setForecast(isValid ? forecast : this.forecast);
    };
    return row;
  }

  fillInputs(indices = this.rows.keys()) {
    for (const index of indices) {
      for (const input of this.rows[index].querySelectorAll("input")) {
        input.value = formatNumber(this.forecast[`${input.name}s`][index], 15);
        input.ariaInvalid = "false";
      }
    }
  }

  editHorizon(index, { median = this.forecast.medians[index], width = this.forecast.widths[index] }) {
    const { distribution, medians, widths } = this.forecast;
    this.forecast = { distribution, medians: medians.with(index, median), widths: widths.with(index, width) };
    this.fillInputs([index]);
    this.setForecast(this.forecast);
  }

  setForecast(forecast) {
    this.forecast = forecast;
    this.store.set(`draft ${this.series.id}`, { round: this.round.round, ...forecast });
    this.showMessage("");
    this.render();
  }

  selectHorizon(index) {
    this.activeIndex = index;
    this.renderHorizons();
  }

  render() {
    const { series, forecast } = this, isDaily = this.isDaily && series.daily.length > 0;
    this.plot.draw({ ...this.preferences, series, forecast, isDaily, isLog: this.preferences.isLog && series.is_non_negative });
    getElement("daily-note").hidden = !(isDaily && series.aggregation === "sum");
    getElement("distribution").value = ["t", "log_t"].includes(forecast.distribution) ? "heavy" : forecast.distribution;
    getElement("width-note").textContent = isLogarithmic(forecast.distribution)
      ? "The width is the standard deviation of the logarithm: 0.1 is about ±10%."
      : "The width is the standard deviation.";
    const narrowerIndex = forecast.widths.findIndex((width, index) => width < forecast.widths[index - 1]);
    getElement("hint").hidden = narrowerIndex < 0;
    if (narrowerIndex >= 0) {
      const [earlier, later] = [narrowerIndex - 1, narrowerIndex].map((index) => formatDay(series.tasks[index].day));
      getElement("hint").textContent = `You are more certain about ${later} than about ${earlier}. Uncertainty usually grows further ahead.`;
    }
    this.renderHorizons();
    this.renderProgress();
  }

  renderHorizons() {
    const percents = this.preferences.intervals.length ? this.preferences.intervals : [90];
    const describe = (index, percent) => describeInterval(this.quantiles.computeInterval(this.forecast, index, percent), percent);
    for (const [index, row] of this.rows.entries()) {
      const invalid = row.querySelector("[aria-invalid=true]");
      row.classList.toggle("active", index === this.activeIndex);
      row.querySelector("output").textContent = invalid ? `The ${invalid.name} ${invalid.dataset.error}.` : describe(index, percents.at(-1));
    }
    const date = Object.assign(document.createElement("b"), { textContent: `${formatDay(this.series.tasks[this.activeIndex].day)}: ` });
    getElement("readout").replaceChildren(date, `${percents.map((percent) => describe(this.activeIndex, percent)).join("; ")}.`);
  }

  renderProgress() {
    const { series: allSeries, deadline } = this.round, { series } = this;
    const submittedCount = allSeries.filter(({ submitted }) => submitted).length;
    const hasSeveralTargets = allSeries.some(({ target }) => target !== series.target);
    const remaining = Date.parse(deadline) - Date.now() - this.clockOffset;
    const hasDraft = Boolean(this.getDraft(series)), next = this.findNextUnfinished();
    Object.assign(getElement("progress"), { max: allSeries.length, value: submittedCount });
    getElement("progress-text").textContent = `${submittedCount} of ${allSeries.length} submitted`;
    getElement("deadline").textContent = remaining < 0 ? "This round has closed" : `Closes in ${formatDuration(remaining)}`;
    getElement("deadline").title = formatTime(deadline);
    for (const [index, other] of allSeries.entries()) {
      const status = this.getDraft(other) ? " (draft)" : other.submitted ? " ✓" : "";
      const option = getElement("series").options[index];
      const text = `${other.location_name}${hasSeveralTargets ? `: ${other.target}` : ""}${status}`;
      if (option.text !== text) option.text = text;
    }
    getElement("series").selectedIndex = allSeries.indexOf(series);
    getElement("navigation").hidden = allSeries.length === 1;
    getElement("next").disabled = !next;
    const [label, tone] = hasDraft ? ["Draft", "warning"] : series.submitted ? ["Submitted", "good"] : ["Starting point", "quiet"];
    Object.assign(getElement("state"), { textContent: label, className: `pill ${tone}` });
    getElement("reset").hidden = !hasDraft;
    getElement("submit").textContent = `${series.submitted ? "Revise" : "Submit"}${next ? " and go to the next" : ""}`;
  }

  showMessage(text, tone = "", link = null) {
    Object.assign(getElement("message"), { className: tone }).replaceChildren(text, ...(link ? [" ", link] : []));
  }

  async submit() {
    const { series, forecast } = this, button = getElement("submit");
    const invalid = getElement("horizons").querySelector("[aria-invalid=true]");
    if (invalid) return invalid.focus();
    if (button.ariaBusy) return;
    this.setForecast(forecast); // a draft, in case the request fails
    const horizons = series.tasks.map(({ horizon }, index) => ({ horizon, median: forecast.medians[index], width: forecast.widths[index] }));
    button.ariaBusy = "true";
    try {
      const response = await fetch("forecast.json", {
        method: "POST",
        headers: { "Content-Type": "application/json", "X-CSRF-Token": getElement("entry").dataset.csrfToken },
        body: JSON.stringify({ round: this.round.round, series: series.id, distribution: forecast.distribution, horizons }),
        signal: AbortSignal.timeout(REQUEST_TIMEOUT_MILLISECONDS),
      });
      const reply = await response.json();
      if (response.ok) this.confirmSubmission(series, forecast);
      else if (response.status === 401 || response.status === 403) {
        const link = Object.assign(document.createElement("a"), { href: "./", textContent: "Log in again" });
        this.showMessage("Your login has expired, so this was not submitted. Your draft is kept.", "critical", link);
      } else this.showMessage(reply.detail, "critical");
    } catch {
      this.showMessage("The server did not answer. Your draft is kept; please submit it again.", "critical");
    } finally {
      button.ariaBusy = null;
    }
  }

  confirmSubmission(series, forecast) {
    series.submitted = forecast;
    if (!this.getDraft(series)) this.store.set(`draft ${series.id}`, null);
    const next = this.findNextUnfinished();
    // The participant may have moved on, or edited again, while the request was under way.
    if (next && this.series === series && this.isFinished(series)) {
      this.showSeries(next);
      getElement("location").focus();
    }
    this.renderProgress();
    const isComplete = this.round.series.every((other) => this.isFinished(other));
    const thanks = `All done, thank you! You can revise until ${formatTime(this.round.deadline)}.`;
    this.showMessage(isComplete ? thanks : `Submitted: ${series.location_name}, ${series.target}.`, "good");
  }
}

function showPageMessage(text) {
  Object.assign(getElement("page-message"), { textContent: text, hidden: false });
}

const response = await fetch("round.json").catch(() => null);
const round = await response?.json().catch(() => null);
if (!response?.ok) showPageMessage(`${round?.detail ?? "The server did not answer."} Reload the page.`);
else if (round.round) new EntryPage(round);
else showPageMessage(`No round is open. ${round.opens_at ? `The next opens on ${formatTime(round.opens_at)}.` : "Please come back later."}`);
