// The file editor: the live check, line numbers, marks on the lines that have problems, and opening a file from disk.

const CHECK_DELAY_MS = 400;
const form = document.getElementById("file-form");
const text = form.elements.yaml;
const gutter = form.querySelector(".editor pre");

let checkTimer;

function checkSoon() {
  clearTimeout(checkTimer);
  checkTimer = setTimeout(() => htmx.trigger("#live-check", "check"), CHECK_DELAY_MS);
}

// A check that ended after the button's own answer would overwrite it.
function cancelCheck() {
  clearTimeout(checkTimer);
  htmx.trigger("#live-check", "htmx:abort");
}

function numberLines() {
  const linesWithProblems = new Set([...form.querySelectorAll("[data-line]")].map((link) => Number(link.dataset.line)));
  const lines = text.value.split("\n").map((_, index) => {
    if (!linesWithProblems.has(index + 1)) return `${index + 1}\n`;
    return Object.assign(document.createElement("mark"), { textContent: `${index + 1}\n` });
  });
  gutter.replaceChildren();
  for (const line of lines) gutter.append(line);
  gutter.scrollTop = text.scrollTop;
}

function moveCursorTo(line, column) {
  const before = text.value.split("\n").slice(0, line - 1);
  const position = before.reduce((sum, one) => sum + one.length + 1, column - 1);
  text.focus();
  text.setSelectionRange(position, position);
  text.scrollTop = (line - 3) * parseFloat(getComputedStyle(text).lineHeight);
}

async function openFile(file, readUrl) {
  const body = new FormData();
  body.append("file", file);
  const headers = { "X-CSRFToken": document.body.dataset.csrf, "HX-Request": "true" };
  const reply = await fetch(readUrl, { method: "POST", body, headers }).catch(() => null);
  if (!reply?.ok) {
    const isText = reply?.headers.get("Content-Type")?.startsWith("text/plain");
    return showRefusal(isText ? await reply.text() : `${file.name} could not be sent. A file may be 1 MiB at most.`);
  }
  const read = await reply.json();
  text.value = read.text;
  if (form.elements.file_name) form.elements.file_name.value = read.name;
  text.dispatchEvent(new Event("input", { bubbles: true }));
}

form.addEventListener("input", checkSoon);
form.addEventListener("submit", cancelCheck);
document.addEventListener("reconnected", checkSoon);
text.addEventListener("input", numberLines);
text.addEventListener("scroll", () => (gutter.scrollTop = text.scrollTop));
document.addEventListener("htmx:afterSettle", numberLines);
form.addEventListener("click", (event) => {
  const { line, column } = event.target.dataset;
  if (!line) return;
  event.preventDefault();
  moveCursorTo(Number(line), Number(column));
});
form.querySelector("[type=file]").addEventListener("change", async ({ target }) => {
  if (target.files.length) await openFile(target.files[0], target.dataset.readUrl);
  target.value = "";
});
numberLines();
