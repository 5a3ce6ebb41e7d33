// Gives Swagger UI's controls the names and focus that it leaves out, for screen readers and keyboards.
const LABELS = {
  "#servers": "Server",
  ".body-param__text, .opblock input[type=file]": "Request body",
  ".copy-to-clipboard > button": "Copy",
};

new MutationObserver(() => {
  const all = (selector) => document.querySelectorAll(selector);
  for (const [selector, label] of Object.entries(LABELS)) all(selector).forEach((one) => (one.ariaLabel = label));
  all("[data-param-name] :is(input, select)").forEach((one) => {
    one.ariaLabel = one.closest("[data-param-name]").dataset.paramName;
  });
  // A link in a button is a second tab stop that does the same.
  all(".opblock-summary-control a[href]").forEach((link) => link.removeAttribute("href"));
  all("pre.microlight").forEach((block) => (block.tabIndex = 0));
}).observe(document.getElementById("swagger-ui"), { childList: true, subtree: true });
