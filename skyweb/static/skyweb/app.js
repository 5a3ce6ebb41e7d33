// Runs on every page: live refreshes, local times, and notices for failed requests and a lost connection.
"use strict";

const MIN_REFRESH_MS = 2000;
const MAX_REFRESH_MS = 6000;
const HEALTH_TIMEOUT_MS = 15000;
const TIME_PARTS = {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23", timeZoneName: "short",
};
const shortTime = new Intl.DateTimeFormat([], TIME_PARTS);
const fullTime = new Intl.DateTimeFormat([], { ...TIME_PARTS, year: "numeric" });

function localise(time) {
  const moment = new Date(time.dateTime);
  time.title = fullTime.format(moment);
  if ("relative" in time.dataset) return;
  time.textContent = (moment.getFullYear() === new Date().getFullYear() ? shortTime : fullTime).format(moment);
}

// Does for a plain-text message what the template filter `with_code` does.
function showRefusal(text) {
  const notice = document.getElementById("refusal");
  const parts = text.split(/`([^`\n]+)`/);
  const asCode = (part) => Object.assign(document.createElement("code"), { textContent: part });
  notice.firstChild.replaceChildren(...parts.map((part, index) => (index % 2 ? asCode(part) : part)));
  notice.hidden = !text;
}

const editedFields = new WeakSet();
document.addEventListener("input", ({ target }) => {
  editedFields.add(target);
  // The error was about the old value.
  target.removeAttribute("aria-invalid");
  target.closest(".field")?.querySelector(".error")?.remove();
});

// A refresh keeps what is in a field. The exception is a field of an edit form that the user has not touched: it follows
// the stored value, together with its hidden `initial-` input, or saving would count it as an edit.
function mayRefreshValue(element) {
  const field = element.closest("input, textarea, select");
  if (!field) return true;
  const name = field.name.replace(/^initial-/, "");
  if (!field.form?.elements[`initial-${name}`]) return field.matches("[type=hidden], [data-navigate]");
  return ![...field.form.elements].some((one) => one.name === name && editedFields.has(one));
}

// A refresh morphs the new HTML into the page. These callbacks keep what the user has ticked, typed or opened, and
// skip any element with data-keep, whose content belongs to a script.
Object.assign(Idiomorph.defaults.callbacks, {
  beforeNodeMorphed(old, fresh) {
    if (fresh.localName === "time") localise(fresh);
    return !old.dataset?.keep;
  },
  // An open popup stays although the server now offers another form, as when someone else has drained the pool.
  beforeNodeRemoved: (node) => !node.matches?.(".popup[open]"),
  beforeAttributeUpdated(name, element) {
    if (name === "value" && element.matches("[type=checkbox], option")) return true;
    return ["value", "checked", "selected"].includes(name) ? mayRefreshValue(element) : !["open", "tabindex"].includes(name);
  },
});

async function checkServer() {
  const health = await fetch(document.body.dataset.healthUrl, { signal: AbortSignal.timeout(HEALTH_TIMEOUT_MS) })
    .then((reply) => reply.ok && reply.json())
    .catch(() => null);
  const offline = document.getElementById("offline");
  if (health && !offline.hidden) document.dispatchEvent(new Event("reconnected"));
  offline.hidden = Boolean(health);
  if (health) document.getElementById("scheduler-down")?.toggleAttribute("hidden", health.scheduler === "alive");
}

async function refreshLiveElements() {
  if (document.hidden) return;
  document.querySelectorAll("[data-live]").forEach((live) => htmx.trigger(live, "refresh"));
  await checkServer();
}

// The refresh interval grows with the server's response time, to ease the load on a busy server.
let sentAt = 0;
let responseMs = 0;
document.addEventListener("htmx:beforeSend", () => (sentAt = performance.now()));
document.addEventListener("htmx:beforeOnLoad", () => (responseMs = performance.now() - sentAt));
setTimeout(async function refreshLoop() {
  await refreshLiveElements();
  setTimeout(refreshLoop, Math.min(Math.max(MIN_REFRESH_MS, 20 * responseMs), MAX_REFRESH_MS));
}, MIN_REFRESH_MS);
document.addEventListener("visibilitychange", refreshLiveElements);
addEventListener("pageshow", ({ persisted }) => persisted && refreshLiveElements());

for (const event of ["DOMContentLoaded", "htmx:afterSettle", "resize"]) {
  addEventListener(event, () => {
    document.querySelectorAll("time:not([title])").forEach(localise);
    // A table that is too wide must take the focus, to be scrolled by keyboard.
    document.querySelectorAll(".scroll").forEach((box) => box.scrollWidth > box.clientWidth && (box.tabIndex = 0));
  });
}

document.addEventListener("htmx:configRequest", ({ detail }) => {
  detail.headers["X-CSRFToken"] = document.body.dataset.csrf;
  if (detail.verb !== "get") return;
  // Leave empty filters out of the URL.
  for (const [name, value] of [...detail.formData]) if (value === "") detail.formData.delete(name);
  // The server keeps these rows in a list while they match its filters, even if newer ones would push them off the page.
  const ticked = [...detail.target.querySelectorAll("tbody :checked")].map((box) => box.value);
  if (ticked.length) detail.headers["X-Ticked"] = ticked.join();
});

document.addEventListener("htmx:afterRequest", ({ detail: { xhr } }) => {
  if (xhr.status < 400 || xhr.status >= 502) return;
  const hasMessage = xhr.getResponseHeader("Content-Type")?.startsWith("text/plain");
  showRefusal(hasMessage ? xhr.responseText : `The server answered ${xhr.status}. Reload the page and try again.`);
});

document.addEventListener("click", async ({ target }) => {
  document.querySelectorAll(":is(.menu, .popup)[open]").forEach((menu) => (menu.open = menu.contains(target)));
  if (target.matches(".dismiss")) target.parentElement.hidden = true;
  if (target.matches("[data-copy]")) {
    getSelection().selectAllChildren(target.previousElementSibling);
    // The clipboard API exists only on HTTPS and on localhost.
    await (navigator.clipboard?.writeText(target.previousElementSibling.textContent) ?? document.execCommand("copy"));
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 2000);
  }
});

document.addEventListener("keydown", ({ key }) => {
  if (key === "Escape") document.querySelectorAll(":is(.menu, .popup)[open]").forEach((menu) => (menu.open = false));
});

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-tick-all]")) {
    target.closest("table").querySelectorAll("[type=checkbox]").forEach((box) => (box.checked = target.checked));
  }
});
