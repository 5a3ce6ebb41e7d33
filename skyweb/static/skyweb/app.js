// Runs on every page: live refreshes, local times, confirmations, and notices for failed requests.
"use strict";

const MIN_REFRESH_MS = 2000;
const MAX_REFRESH_MS = 6000;
const shortTime = new Intl.DateTimeFormat([], {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23",
});
const shortDate = new Intl.DateTimeFormat([], { dateStyle: "medium" });
const fullTime = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "long" });

function localise(time) {
  const moment = new Date(time.dateTime);
  time.title = fullTime.format(moment);
  if ("relative" in time.dataset) return;
  time.textContent = (moment.getFullYear() === new Date().getFullYear() ? shortTime : shortDate).format(moment);
}

function showRefusal(text) {
  const notice = document.getElementById("refusal");
  notice.firstChild.textContent = text;
  notice.hidden = !text;
}

// A refresh morphs the new HTML into the page. These callbacks keep what the user has ticked, typed or opened, and
// skip any element with data-keep, whose content belongs to a script.
Object.assign(Idiomorph.defaults.callbacks, {
  beforeNodeMorphed(old, fresh) {
    if (fresh.localName === "time") localise(fresh);
    return !old.dataset?.keep;
  },
  beforeNodeRemoved: (old) => !old.matches?.("tr:has(:checked)"),
  beforeAttributeUpdated(name, element) {
    if (name === "value") return !element.matches("input:not([type=hidden], [type=checkbox]), textarea, select");
    if (element.matches("[data-navigate] option")) return true;
    return !["checked", "open", "selected"].includes(name);
  },
});

function refreshLiveElements() {
  if (!document.hidden) document.querySelectorAll("[data-live]").forEach((live) => htmx.trigger(live, "refresh"));
}

// The refresh interval grows with the server's response time, to ease the load on a busy server.
let sentAt = 0;
let responseMs = 0;
document.addEventListener("htmx:beforeSend", () => (sentAt = performance.now()));
document.addEventListener("htmx:beforeOnLoad", () => (responseMs = performance.now() - sentAt));
setTimeout(function refreshLoop() {
  refreshLiveElements();
  setTimeout(refreshLoop, Math.min(Math.max(MIN_REFRESH_MS, 20 * responseMs), MAX_REFRESH_MS));
}, MIN_REFRESH_MS);
document.addEventListener("visibilitychange", refreshLiveElements);

for (const event of ["DOMContentLoaded", "htmx:afterSettle"]) {
  document.addEventListener(event, () => document.querySelectorAll("time:not([title])").forEach(localise));
}

document.addEventListener("htmx:configRequest", ({ detail }) => {
  detail.headers["X-CSRFToken"] = document.body.dataset.csrf;
  if (detail.verb !== "get") return;
  // Leave empty filters out of the URL.
  for (const [name, value] of [...detail.formData]) if (value === "") detail.formData.delete(name);
});

document.addEventListener("htmx:afterRequest", ({ detail: { xhr } }) => {
  if (xhr.status >= 400 && xhr.status < 502) {
    const hasMessage = xhr.getResponseHeader("Content-Type")?.startsWith("text/plain");
    showRefusal(hasMessage ? xhr.responseText : `The server answered ${xhr.status}. Reload the page and try again.`);
  }
  if (xhr.status) document.getElementById("offline").hidden = xhr.status < 502;
});
for (const event of ["htmx:sendError", "htmx:timeout"]) {
  document.addEventListener(event, () => (document.getElementById("offline").hidden = false));
}

document.addEventListener("submit", (event) => {
  const zone = event.target.querySelector("[data-zone]");
  if (zone) zone.value = shortTime.resolvedOptions().timeZone;
  const question = event.submitter?.dataset.confirm ?? event.target.dataset.confirm;
  if (question && !confirm(question)) {
    event.preventDefault();
    event.stopPropagation();
  }
}, true);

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
  if (target.matches("[data-navigate]")) location.assign(target.value);
  if (target.matches("[data-tick-all]")) {
    target.closest("table").querySelectorAll("[type=checkbox]").forEach((box) => (box.checked = target.checked));
  }
});
