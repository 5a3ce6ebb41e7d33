// The <log-viewer> element, which shows a bounded window of one log. While following, a WebSocket delivers new output.
// While paused, the socket is closed and the window moves by HTTP range requests. Links name a line by byte offset.

import { LogSource, Refusal, Search } from "./log-source.js";
import { Screen, nodesOf } from "./terminal.js";

const STEP_BYTES = 128 * 1024;
const TAIL_BYTES = 256 * 1024;
const MAX_BACKLOG_BYTES = 512 * 1024;
const FOLLOWED_ROWS = 1000;
const MAX_ROWS = 3000;
const MAX_CHARACTERS = 600_000;
const MIN_ROWS = 40;
const MAX_STEPS = 16;
const PAINT_MS = 100;
const RETRY_MS = 1000;
const SOCKET_TIMEOUT_MS = 30_000; // The server sends a frame at least every 10 s.
const NEWLINE = 10;

class LogViewer extends HTMLElement {
  #parts; // The elements with data-part, by name.
  #screen = null;
  #backlog = []; // Frames that have arrived since the last paint.
  #logId = null;
  #size = 0;
  #socket = null;
  #mode = "paused"; // Or "following", or "scrolled": paused until the reader is back at the bottom.
  #complete = false;
  #generation = 0; // Incremented whenever the window moves, so that the reply to an outdated request is ignored.
  #source;
  #search;
  #isCut = false; // From the loss of a socket until the next one delivers a frame.
  #timers = {};
  #paintDelayMs = PAINT_MS;
  #listening;

  connectedMoveCallback() {} // With this defined, a refresh that only moves the element keeps its socket.

  connectedCallback() {
    this.#parts = Object.fromEntries([...this.querySelectorAll("[data-part]")].map((one) => [one.dataset.part, one]));
    this.#listening = new AbortController();
    const on = (target, type, handler) => target.addEventListener(type, handler, { signal: this.#listening.signal });
    const { pane, follow, top, earlier, later, more } = this.#parts;
    this.#source = new LogSource(this.dataset);
    const search = (this.#search = new Search(this.#source, this.#parts));
    const find = () => this.#reportFailure(search.start(this.querySelector("[type=search]").value));
    on(follow, "click", () => (this.#isLive() ? this.#pause("paused") : this.#follow()));
    on(top, "click", () => this.#reportFailure(this.#jump(0)));
    on(earlier, "click", () => (this.#pause("paused"), this.#reportFailure(this.#loadEarlier())));
    on(later, "click", () => this.#reportFailure(this.#loadLater()));
    on(more, "click", () => this.#reportFailure(search.findMore()));
    on(pane, "scroll", () => this.#scrolled());
    on(this, "submit", (event) => (event.preventDefault(), find()));
    on(this, "input", ({ target }) => target.value || find());
    on(this, "click", (event) => this.#openLink(event));
    on(pane, "keydown", (event) => this.#handleKey(event));
    // An open socket would keep the page out of the browser's page cache, or be cut there.
    on(window, "pagehide", () => this.#pause(this.#mode));
    on(window, "pageshow", ({ persisted }) => persisted && this.#isLive() && this.#follow());
    on(window, "hashchange", () => this.#openLinkedLine());
    // While paused, pin refreshes to this log, so that a new attempt does not replace what the user is reading.
    on(document, "htmx:configRequest", ({ detail }) => {
      if (this.#mode !== "following" && !detail.path.includes("log=")) detail.parameters.log = this.dataset.log;
    });
    if (!this.#openLinkedLine()) this.#follow();
  }

  disconnectedCallback() {
    this.#listening.abort();
    this.#pause("paused");
  }

  // Following

  #isLive() {
    return this.#mode === "following" && !this.#complete;
  }

  #follow() {
    this.#pause("following");
    const query = new URLSearchParams(this.dataset.query);
    query.set("tail_bytes", TAIL_BYTES);
    if (this.#screen && this.#logId) query.set("cursor", `0_${this.#logId}.${this.#screen.end}`);
    const socket = new WebSocket(`${location.origin.replace("http", "ws")}${this.dataset.socketUrl}?${query}`);
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.#paint();
    socket.onmessage = ({ data }) => this.#receive(new Uint8Array(data));
    socket.onclose = () => this.#reconnect();
    this.#socket = socket;
    this.#setTimer("socket", SOCKET_TIMEOUT_MS, () => this.#reconnect());
    this.#paint();
  }

  #pause(mode) {
    if (this.#socket) {
      const socket = this.#socket;
      socket.onmessage = socket.onclose = this.#socket = null;
      socket.onopen = () => socket.close(); // Closing it while it connects would log an error.
      if (socket.readyState === WebSocket.OPEN) socket.close();
    }
    Object.values(this.#timers).forEach(clearTimeout);
    this.#timers = {};
    this.#writeBacklog();
    this.#mode = mode;
    this.#generation++;
    this.#paint();
  }

  #receive(message) {
    const split = message.indexOf(NEWLINE);
    const header = JSON.parse(new TextDecoder().decode(message.subarray(0, split)));
    this.#setTimer("socket", SOCKET_TIMEOUT_MS, () => this.#reconnect());
    this.#isCut = false;
    if (header.type === "log") {
      [this.#logId, this.#size] = [header.id, header.offset + header.size];
      this.#backlog.push({ offset: header.offset, bytes: message.subarray(split + 1) });
      // Skip output that arrives too fast to draw. The user can still load it as earlier lines.
      while (this.#size - this.#backlog[0].offset > MAX_BACKLOG_BYTES) this.#backlog.shift();
    }
    if (header.done) {
      this.#complete = true;
      this.#pause("following");
      this.#reportFailure(this.#fillWindow());
      refreshLiveElements();
    } else {
      this.#timers.paint ??= setTimeout(() => {
        delete this.#timers.paint;
        const [before, began] = [this.#screen, performance.now()];
        this.#writeBacklog();
        this.#paint();
        // Spend at most a fifth of the time painting, so that the page stays responsive under heavy output.
        this.#paintDelayMs = Math.max(PAINT_MS, 4 * (performance.now() - began));
        if (!before) this.#reportFailure(this.#fillWindow());
      }, this.#paintDelayMs);
    }
  }

  #writeBacklog() {
    for (const { offset, bytes } of lastLines(this.#backlog.splice(0), FOLLOWED_ROWS)) {
      if (offset === this.#screen?.end) this.#screen.write(bytes);
      else this.#replace(screenOf(offset, bytes));
      this.#drop(this.#screen.keepLast(Math.min(FOLLOWED_ROWS, rowsThatFit(this.#screen.rows.toReversed()))));
    }
  }

  /** A socket does not say why it closed, so ask over HTTP whether the log may still be read. */
  #reconnect() {
    this.#isCut = true;
    this.#pause("following");
    const generation = this.#generation;
    this.#setTimer("socket", RETRY_MS, async () => {
      const error = await this.#catchUp().then(() => null, (reason) => reason);
      if (generation !== this.#generation) return;
      if (error instanceof Refusal) this.#showError(error);
      else if (error) this.#reconnect();
      else this.#follow();
    });
  }

  /** Reads the log's new end over HTTP, so that the log shows even behind a proxy that passes no sockets. */
  async #catchUp() {
    const generation = this.#generation;
    await this.#read(0, 0);
    const offset = Math.max(this.#screen?.end ?? 0, this.#size - TAIL_BYTES);
    const bytes = offset < this.#size && (await this.#read(offset, this.#size - offset));
    if (bytes && generation === this.#generation) this.#backlog.push({ offset, bytes });
  }

  #scrolled() {
    const { pane } = this.#parts;
    const atBottom = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;
    if (this.#mode === "following" && !atBottom) this.#pause("scrolled");
    else if (this.#mode === "scrolled" && atBottom && !this.#complete) this.#follow();
  }

  // Moving by ranges

  /** Loads earlier lines if few are shown, which happens when the log's tail is one long progress bar. */
  async #fillWindow() {
    if (this.#screen?.rows.length < MIN_ROWS) await this.#loadEarlier();
  }

  async #loadEarlier() {
    const screen = this.#screen;
    for (let step = 0, added = 0; step < MAX_STEPS && added < MIN_ROWS && screen.start > 0; step++) {
      const [end, generation] = [screen.start, this.#generation];
      const start = Math.max(0, end - STEP_BYTES);
      const earlier = screenOf(start, await this.#read(start, end - start));
      if (generation !== this.#generation || screen !== this.#screen || screen.start !== end) return;
      // At most half the window is new, so that the line being read stays in it.
      earlier.keepLast(Math.ceil(rowsThatFit(earlier.rows.toReversed()) / 2));
      added += earlier.rows.length;
      this.#keepScrollPosition(screen.rows[0], () => {
        screen.prepend(earlier);
        if (this.#mode !== "following") this.#drop(screen.keepFirst(rowsThatFit(screen.rows)));
      });
    }
  }

  async #loadLater() {
    this.#pause("paused");
    const [screen, generation] = [this.#screen, this.#generation];
    const bytes = await this.#read(screen.end, STEP_BYTES);
    if (generation !== this.#generation) return;
    this.#keepScrollPosition(screen.rows.at(-1), () => {
      const maxRows = screen.rows.length + MAX_ROWS / 2;
      screen.write(bytes);
      this.#drop(screen.keepFirst(maxRows));
      this.#drop(screen.keepLast(rowsThatFit(screen.rows.toReversed())));
    });
  }

  async #jump(offset, marked = false) {
    this.#pause("paused");
    const [start, generation] = [Math.max(0, offset - STEP_BYTES / 4), this.#generation];
    const bytes = await this.#read(start, STEP_BYTES);
    if (generation !== this.#generation) return;
    const screen = screenOf(start, bytes, offset);
    const index = screen.rows.findLastIndex((row) => row.offset <= offset);
    const row = screen.rows[index];
    this.#replace(screen);
    this.#drop([...screen.keepFirst(index + MAX_ROWS / 2), ...screen.keepLast(MAX_ROWS)]);
    this.#paint();
    if (!row) return;
    this.#mark(marked ? row.element : null);
    const { pane } = this.#parts;
    pane.scrollTop = row.element.offsetTop - pane.clientHeight / 3;
    pane.scrollIntoView({ block: "nearest" });
  }

  #openLinkedLine() {
    const offset = location.hash.match(/^#at-(\d{1,15})$/)?.[1];
    if (offset) this.#reportFailure(this.#jump(Number(offset), true));
    return Boolean(offset);
  }

  #openLink(event) {
    const link = event.target.closest("a");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    history.replaceState(null, "", link.href);
    if (!this.#parts.rows.contains(link)) return this.#openLinkedLine();
    this.#pause("paused");
    this.#mark(link.parentElement);
  }

  /** Enter links to the first line in view. Shift with an arrow links to the line above or below the marked one. */
  #handleKey(event) {
    const { pane, rows } = this.#parts;
    const sibling = event.shiftKey && { ArrowUp: "previousSibling", ArrowDown: "nextSibling" }[event.key];
    if (event.target !== pane || !(sibling || event.key === "Enter")) return;
    event.preventDefault();
    const marked = sibling && this.querySelector(".marked");
    const line = marked ? marked[sibling] : [...rows.children].find((one) => one.offsetTop >= pane.scrollTop);
    line?.firstChild.click();
    line?.scrollIntoView({ block: "nearest" });
  }

  #mark(line) {
    this.querySelector(".marked")?.classList.remove("marked");
    line?.classList.add("marked");
    this.#search.highlight(line);
  }

  // Drawing

  #paint() {
    const { pane, rows, earlier, later, follow, state } = this.#parts;
    const screen = this.#screen;
    let next = null;
    for (const row of screen?.changed.size ? screen.rows.toReversed() : []) {
      row.element ??= rows.insertBefore(document.createElement("div"), next);
      if (screen.changed.has(row)) {
        const link = Object.assign(this.#source.link(row.offset), { tabIndex: -1, title: "Link to this line" });
        row.element.replaceChildren(link, ...nodesOf(row));
      }
      next = row.element;
    }
    screen?.changed.clear();
    const following = this.#mode === "following";
    const focused = document.activeElement;
    earlier.hidden = !screen?.start;
    later.hidden = following || !screen || screen.end >= this.#size;
    if (focused?.hidden && pane.contains(focused)) pane.focus({ preventScroll: true });
    follow.textContent = this.#complete ? "End" : following ? "Pause" : "Follow";
    const connecting = following && this.#socket?.readyState !== WebSocket.OPEN;
    const live = this.#isCut ? "The live connection is lost. Reconnecting…" : connecting ? "Connecting…" : "Following";
    const status = this.#complete && !this.#isCut ? "Ended" : following ? live : "Paused";
    if (state.textContent !== status) state.textContent = status; // A screen reader would read each write aloud.
    rows.dataset.empty = this.#complete ? "The log is empty." : connecting ? "Connecting…" : "No output yet.";
    if (following) pane.scrollTop = pane.scrollHeight;
  }

  #keepScrollPosition(row, change) {
    const { pane } = this.#parts;
    const place = row ? row.element.offsetTop - pane.scrollTop : 0;
    change();
    this.#paint();
    if (row && this.#mode !== "following") pane.scrollTop = row.element.offsetTop - place;
  }

  #replace(screen) {
    this.#parts.rows.replaceChildren();
    this.#screen = screen;
  }

  #drop(rows) {
    for (const row of rows) row.element?.remove();
  }

  // Requests

  async #read(offset, size) {
    const reply = await this.#source.get("range", { offset, size });
    this.#parts.refusal.hidden = true;
    this.#size = Math.max(this.#size, Number(reply.headers.get("Log-Size")));
    return new Uint8Array(await reply.arrayBuffer());
  }

  #reportFailure(work) {
    work.catch((error) => this.#showError(error));
  }

  #showError(error) {
    const reason = error instanceof Refusal ? error.message : "The server did not answer. Try again.";
    if (error instanceof Refusal) this.#pause("paused");
    Object.assign(this.#parts.refusal, { hidden: false, textContent: `The log cannot be read. ${reason}` });
  }

  #setTimer(name, milliseconds, action) {
    clearTimeout(this.#timers[name]);
    this.#timers[name] = setTimeout(action, milliseconds);
  }
}

/** A screen of `bytes`, which start at `offset`. Skips a partial first line, if the next starts by `latest`. */
function screenOf(offset, bytes, latest = offset + bytes.length - 1) {
  const first = offset && bytes.indexOf(NEWLINE) + 1;
  const skipped = offset + first <= latest ? first : 0;
  const screen = new Screen(offset + skipped);
  screen.write(bytes.subarray(skipped));
  return screen;
}

/** Trims `frames` to their last `lines` lines. */
function lastLines(frames, lines) {
  for (let index = frames.length - 1; index >= 0; index--) {
    const { offset, bytes } = frames[index];
    for (let at = bytes.length; at > 0 && (at = bytes.lastIndexOf(NEWLINE, at - 1)) >= 0; ) {
      if (lines-- === 0) return [{ offset: offset + at, bytes: bytes.subarray(at) }, ...frames.slice(index + 1)];
    }
  }
  return frames;
}

/** How many of `rows`, counted from the first, fit within MAX_ROWS and MAX_CHARACTERS. */
function rowsThatFit(rows) {
  let characters = 0;
  const over = rows.findIndex((row) => (characters += row.length + 20 * row.runs.length) > MAX_CHARACTERS);
  return Math.min(MAX_ROWS, over < 0 ? MAX_ROWS : over + 1);
}

customElements.define("log-viewer", LogViewer);
