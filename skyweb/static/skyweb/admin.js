// Django admin sends its forms in the ordinary way. This keeps Reload, Back and a double click from sending one again.
"use strict";

const PATIENCE_MS = 10_000; // A form that downloads a file leaves the page open, and no event says that it is done.
const sentAt = new Map();

// The browser then remembers a question or a refused form as a GET of its address.
history.replaceState(history.state, "");

document.addEventListener("submit", (event) => {
  const { target: form, timeStamp: now } = event;
  if (event.defaultPrevented || form.getAttribute("method") !== "post") return;
  if (sentAt.has(form) && now - sentAt.get(form) < PATIENCE_MS) event.preventDefault();
  else sentAt.set(form, now);
});
for (const type of ["change", "pageshow"]) addEventListener(type, () => sentAt.clear());

// The search box's own label is only an icon.
addEventListener("DOMContentLoaded", () => document.getElementById("searchbar")?.setAttribute("aria-label", "Search"));
