// Keeps the menus and filters that choose what a page shows in step with what it does show.
"use strict";

const FILTERS = "form:not([method=post])";

// After Back or Reload, a browser would put back the choice that led away from the page.
document.querySelectorAll(FILTERS).forEach((form) => form.setAttribute("autocomplete", "off"));
// A page from the browser's page cache still has that choice. A form that a script handles has not led away.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) document.querySelectorAll(`${FILTERS}:not([hx-get], [data-keep] *)`).forEach((form) => form.reset());
});

// A <select data-navigate>, inside a form, has addresses as its values.
document.addEventListener("change", ({ target }) => target.matches("[data-navigate]") && location.assign(target.value));
// In a closed menu, each of these keys would choose an option, and so leave the page. In an open one, Enter chooses.
document.addEventListener("keydown", (event) => {
  const { target, key, altKey, ctrlKey, metaKey } = event;
  if (!target.matches("[data-navigate]") || !target.showPicker || altKey || ctrlKey || metaKey) return;
  if (!/^(Arrow.*|Page.*|Home|End|\S)$/.test(key)) return;
  event.preventDefault();
  target.showPicker();
});
