// The <line-chart> and <bar-chart> elements, drawn by uPlot. templates/partials/chart.html writes their markup.
//
// A live refresh changes only an element's data-series attribute, and the existing plot redraws with the new data.
// uPlot itself is fetched when the first chart appears, which on a job's page may be long after the page loaded.

const FONT = `11px ${getComputedStyle(document.body).fontFamily}`;
const DAY_SECONDS = 86_400;
const BAR_WIDTH = 0.8; // The fraction of its period that a bar covers.
const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const numberFormat = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });
const twoDecimals = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
let libraryLoading;

function loadLibrary({ scriptUrl, styleUrl }) {
  const load = (tag, attributes) => new Promise((onload, onerror) => {
    document.head.append(Object.assign(document.createElement(tag), attributes, { onload, onerror }));
  });
  libraryLoading ??= Promise.all([
    load("script", { src: scriptUrl }),
    load("link", { rel: "stylesheet", href: styleUrl }),
  ]).then(() => true, () => (libraryLoading = null)); // After a failure, the next change of data tries again.
  return libraryLoading;
}

/** What both kinds of chart share. Each subclass turns its `series` into uPlot's columns, ranges and labels. */
class Chart extends HTMLElement {
  static observedAttributes = ["data-series"];
  series; // The parsed data-series attribute.
  #plot;
  #tooltip = Object.assign(document.createElement("div"), { className: "chart-tooltip", hidden: true });
  #resizeObserver = new ResizeObserver(() => this.#plot?.setSize(this.#size()));
  #redraw = () => this.#plot?.redraw(false);

  connectedMoveCallback() {} // With this defined, a refresh that only moves the element keeps its plot.

  connectedCallback() {
    this.#resizeObserver.observe(this);
    darkScheme.addEventListener("change", this.#redraw);
    this.#update();
  }

  disconnectedCallback() {
    this.#resizeObserver.disconnect();
    darkScheme.removeEventListener("change", this.#redraw);
    this.#plot?.destroy();
    this.#plot = null;
  }

  attributeChangedCallback(name, before, after) {
    if (before !== null && before !== after) this.#update();
  }

  /** A function for uPlot that reads a --chart-NAME colour at each draw, so that a change of theme takes effect. */
  color(name) {
    return () => getComputedStyle(this).getPropertyValue(`--chart-${name}`);
  }

  /** The zone that the page names beside the chart, or else the browser's. */
  get timeZone() {
    return this.closest("[data-time-zone]")?.dataset.timeZone;
  }

  formatTime(seconds, fields) {
    return new Date(seconds * 1000).toLocaleString([], { ...fields, hourCycle: "h23", timeZone: this.timeZone });
  }

  async #update() {
    if (!(await loadLibrary(this.dataset)) || !this.isConnected) return;
    this.series = JSON.parse(this.dataset.series);
    if (this.#plot) return this.#plot.setData(this.columns());
    this.#plot = new uPlot(this.#options(), this.columns(), this.firstElementChild);
    this.#plot.over.append(this.#tooltip);
  }

  #size() {
    return { width: this.clientWidth, height: this.clientHeight };
  }

  #options() {
    const line = { stroke: this.color("grid"), width: 1 };
    const axis = { font: FONT, stroke: this.color("label"), gap: 3 };
    const timeAxis = { size: 22, space: 70, grid: { show: false }, ticks: { ...line, size: 4 } };
    const valueAxis = { size: labelWidth, space: 24, grid: line, ticks: { show: false } };
    return {
      ...this.#size(),
      padding: [8, 28, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, points: { show: false }, move: snapToNearestPoint },
      ...(this.timeZone && { tzDate: (seconds) => uPlot.tzDate(new Date(seconds * 1000), this.timeZone) }),
      scales: { x: { range: () => this.timeRange() }, y: { range: (plot, min, max) => [0, this.axisTop(max) || 1] } },
      axes: [
        { ...axis, ...timeAxis, values: (plot, ticks, index, space, step) => ticks.map((at) => this.#tick(at, step)) },
        { ...axis, ...valueAxis, values: (plot, ticks) => ticks.map((value) => this.formatTick(value)) },
      ],
      series: [{}, ...this.seriesOptions()],
      hooks: { setCursor: [(plot) => this.#showTooltip(plot)] },
    };
  }

  /** Labels a tick on the time axis. `step` is the number of seconds between ticks. */
  #tick(at, step) {
    const clock = { hour: "2-digit", minute: "2-digit" };
    if (step < 60) return this.formatTime(at, { ...clock, second: "2-digit" });
    if (step >= 28 * DAY_SECONDS) return this.formatTime(at, { month: "short", year: "numeric" });
    const time = this.formatTime(at, clock);
    return step >= DAY_SECONDS || !/[1-9]/.test(time) ? this.formatTime(at, { month: "short", day: "numeric" }) : time;
  }

  #showTooltip({ cursor: { idx, left }, over }) {
    this.#tooltip.hidden = idx == null;
    if (idx == null) return;
    this.#tooltip.textContent = this.tooltip(idx);
    const width = this.#tooltip.offsetWidth;
    this.#tooltip.style.left = `${Math.min(Math.max(0, left - width / 2), over.clientWidth - width)}px`;
  }
}

/** Samples over time. data-series holds { times, values, unit, limit }; a limit is drawn as a dashed line. */
class LineChart extends Chart {
  columns() {
    const { times, values, limit } = this.series;
    return [times, values, times.map(() => limit)];
  }

  seriesOptions() {
    const points = { show: (plot) => plot.data[0].length === 1, fill: this.color("busy") }; // One sample makes no line.
    return [
      { stroke: this.color("busy"), fill: this.color("area"), width: 1.5, points },
      { stroke: this.color("label"), dash: [3, 3], points: { show: false } },
    ];
  }

  timeRange() {
    const { times } = this.series;
    return [times[0], Math.max(times.at(-1), times[0] + 10)];
  }

  axisTop(max) {
    return this.series.unit === "%" ? Math.max(100, max) : 1.1 * max;
  }

  formatTick(value) {
    return numberFormat.format(value);
  }

  tooltip(index) {
    const { times, values, unit } = this.series;
    const time = this.formatTime(times[index], { dateStyle: "medium", timeStyle: "long" });
    return `${time}\n${numberFormat.format(values[index])}${unit}`;
  }
}

/** Amounts by period. data-series holds { start, end, unit, bars: [{ name, start, end, value, idle }] }. */
class BarChart extends Chart {
  // Each whole bar is drawn in the idle colour, and its busy part is then drawn over it.
  columns() {
    const { bars } = this.series;
    const middles = bars.map(({ start, end }) => (start + end) / 2);
    return [middles, bars.map(({ value }) => value), bars.map(({ value, idle }) => value - idle)];
  }

  // uPlot would take the bars' width from the gaps between them, which is wrong when empty periods are left out.
  seriesOptions() {
    const inSeconds = (measure) => ({ unit: 1, values: () => this.series.bars.map(measure) });
    const x0 = inSeconds(({ start, end }) => start + ((end - start) * (1 - BAR_WIDTH)) / 2);
    const size = inSeconds(({ start, end }) => (end - start) * BAR_WIDTH);
    const bars = { paths: uPlot.paths.bars({ disp: { x0, size } }), width: 0, points: { show: false } };
    return [{ ...bars, fill: this.color("idle") }, { ...bars, fill: this.color("busy") }];
  }

  timeRange() {
    return [this.series.start, this.series.end];
  }

  axisTop(max) {
    return 1.1 * max;
  }

  formatTick(value) {
    return this.series.unit + numberFormat.format(value);
  }

  tooltip(index) {
    const { bars, unit } = this.series;
    const { name, value, idle } = bars[index];
    return `${name}\n${unit}${twoDecimals.format(value)}, of which ${unit}${twoDecimals.format(idle)} idle`;
  }
}

function snapToNearestPoint(plot, left, top) {
  return [left < 0 ? left : plot.valToPos(plot.data[0][plot.posToIdx(left)], "x"), top];
}

/** The width in pixels that the value axis needs for its longest label. */
function labelWidth(plot, labels) {
  return 10 + 6.5 * Math.max(3, ...(labels ?? []).map((label) => label.length));
}

customElements.define("line-chart", LineChart);
customElements.define("bar-chart", BarChart);
