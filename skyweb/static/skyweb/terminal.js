// Turns a log's bytes into rows of coloured text, as a terminal would, so that progress bars redraw in place.
//
// No library fits. The ANSI-to-HTML ones have no cursor, and xterm.js (tried at 6.0.0) would make the log page worse:
// - It injects <style> elements and style attributes, and takes no nonce. Under our content security policy it shows
//   no colours and loses its monospace font.
// - It can only append, so loading earlier lines would mean parsing and drawing the whole window again.
// - Only the visible rows are in the page, so the browser's find and screen readers see one screenful, and native text
//   selection is turned off.
// - It wraps at a fixed column, so a progress bar that is wider than the pane adds a row at each redraw.

const NEWLINE = 10;
const MAX_ROW_LENGTH = 2048;
const CONTROL = /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b[()]?[^[\]]|[\0-\x08\x0b-\x1f\x7f]/g;
// The start of an escape sequence whose end is in the next chunk.
const UNFINISHED = /\x1b(\[[0-?]{0,40}|\][^\x07\x1b]{0,1000}\x1b?|[()])?$/;
const PLAIN = {};
const ATTRIBUTES = {
  1: { bold: true }, 2: { faint: true }, 3: { italic: true }, 4: { underline: true },
  22: { bold: false, faint: false }, 23: { italic: false }, 24: { underline: false },
  39: { color: "" }, 49: { background: "" },
};

export class Screen {
  rows = []; // Each is { offset, runs: [[text, style]], length }.
  changed = new Set();
  #row = 0;
  #column = 0;
  #style = PLAIN;
  #pending = "";
  #decoder = new TextDecoder();

  /** `start` and `end` are the byte offsets in the log that the rows cover. */
  constructor(start) {
    this.start = this.end = start;
  }

  write(bytes) {
    for (let at = 0; at < bytes.length; ) {
      const piece = bytes.subarray(at, at + MAX_ROW_LENGTH);
      const newline = piece.indexOf(NEWLINE);
      const taken = newline < 0 ? piece.length : newline + 1;
      // Create a row only when its first byte arrives, so that the row's offset is that byte's.
      this.rows[this.#row] ??= { offset: this.end, runs: [], length: 0 };
      this.changed.add(this.rows[this.#row]);
      const text = this.#decoder.decode(piece.subarray(0, taken), { stream: true });
      this.#interpret(newline < 0 ? text : text.slice(0, -1));
      at += taken;
      this.end += taken;
      if (newline >= 0) this.#pending = "";
      if (newline >= 0 || this.#column >= MAX_ROW_LENGTH) [this.#row, this.#column] = [this.#row + 1, 0];
    }
  }

  /** Inserts the rows of `earlier`, a screen that ends where this one starts. */
  prepend(earlier) {
    this.rows = earlier.rows.concat(this.rows);
    this.#row += earlier.rows.length;
    this.start = earlier.start;
    for (const row of earlier.rows) this.changed.add(row);
  }

  /** Keeps the last `maxRows` rows, and returns the dropped ones. */
  keepLast(maxRows) {
    const dropped = this.rows.splice(0, Math.max(0, this.rows.length - maxRows));
    if (dropped.length) [this.start, this.#row] = [this.rows[0].offset, Math.max(0, this.#row - dropped.length)];
    return dropped;
  }

  /** Keeps the first `maxRows` rows, and returns the dropped ones. */
  keepFirst(maxRows) {
    const dropped = this.rows.splice(maxRows);
    if (dropped.length) {
      [this.end, this.#row, this.#column] = [dropped[0].offset, maxRows, 0];
      [this.#style, this.#pending, this.#decoder] = [PLAIN, "", new TextDecoder()];
    }
    return dropped;
  }

  #interpret(piece) {
    let text = this.#pending + piece;
    this.#pending = text.match(UNFINISHED)?.[0] ?? "";
    text = text.slice(0, text.length - this.#pending.length);
    let at = 0;
    for (const control of text.matchAll(CONTROL)) {
      this.#writeText(text.slice(at, control.index));
      this.#applyControl(control[2] ?? control[0], control[1] ?? "");
      at = control.index + control[0].length;
    }
    this.#writeText(text.slice(at));
  }

  #applyControl(command, parameters) {
    const count = parseInt(parameters) || 1;
    const row = this.rows[this.#row];
    if (command === "m") this.#style = applyStyleCodes(this.#style, parameters);
    if ("\rF".includes(command)) this.#column = 0;
    if ("\bD".includes(command)) this.#column = Math.max(0, this.#column - count);
    if ("AF".includes(command)) this.#row = Math.max(0, this.#row - count);
    if (command === "B") this.#row = Math.min(this.rows.length - 1, this.#row + count);
    if (command === "C") this.#column = Math.min(MAX_ROW_LENGTH, this.#column + count);
    if (command === "G") this.#column = Math.min(MAX_ROW_LENGTH, count - 1);
    if (command === "K" && parameters !== "1") {
      row.length = parameters === "2" ? 0 : Math.min(row.length, this.#column);
      row.runs = slice(row.runs, 0, row.length);
      this.changed.add(row);
    }
  }

  #writeText(text) {
    if (!text) return;
    const row = this.rows[this.#row];
    const end = this.#column + text.length;
    if (this.#column > row.length) row.runs.push([" ".repeat(this.#column - row.length), PLAIN]);
    if (this.#column >= row.length) row.runs.push([text, this.#style]);
    else row.runs = [...slice(row.runs, 0, this.#column), [text, this.#style], ...slice(row.runs, end, row.length)];
    row.length = Math.max(row.length, end);
    this.#column = end;
    this.changed.add(row);
  }
}

/** A row's text, as strings and styled <span> elements. */
export function nodesOf(row) {
  return row.runs.map(([text, style]) => {
    if (style === PLAIN) return text;
    const span = Object.assign(document.createElement("span"), { textContent: text });
    Object.assign(span.style, {
      // The named colours are all light, so the default text on such a background is black.
      color: style.color ?? (style.background?.startsWith("var") ? "black" : ""),
      backgroundColor: style.background ?? "",
      fontWeight: style.bold ? "bold" : "",
      fontStyle: style.italic ? "italic" : "",
      textDecoration: style.underline ? "underline" : "",
      opacity: style.faint ? 0.7 : "",
    });
    return span;
  });
}

function slice(runs, from, to) {
  const kept = [];
  let at = 0;
  for (const [text, style] of runs) {
    const part = text.slice(Math.max(0, from - at), Math.max(0, to - at));
    if (part) kept.push([part, style]);
    at += text.length;
  }
  return kept;
}

function applyStyleCodes(style, parameters) {
  const codes = parameters.split(/[;:]/).map(Number);
  while (codes.length) {
    const code = codes.shift();
    const [tens, units] = [Math.floor(code / 10), code % 10];
    const part = { 3: "color", 9: "color", 4: "background", 10: "background" }[tens];
    if (code === 0) style = PLAIN;
    else if (code in ATTRIBUTES) style = { ...style, ...ATTRIBUTES[code] };
    else if (part && units < 8) style = { ...style, [part]: palette(units) };
    else if (part && units === 8) {
      style = { ...style, [part]: codes.shift() === 5 ? palette(codes.shift()) : `rgb(${codes.splice(0, 3)})` };
    }
  }
  return style;
}

function palette(index) {
  if (index < 16) return `var(--ansi-${index % 8})`;
  if (index >= 232) return `rgb(${Array(3).fill(8 + 10 * (index - 232))})`;
  const levels = [36, 6, 1].map((step) => Math.floor((index - 16) / step) % 6);
  return `rgb(${levels.map((level) => level && 55 + 40 * level)})`;
}
