// Sends every POST form through htmx. No POST then enters the browser's history, so Reload and Back repeat nothing, and a
// refusal or a lost connection leaves the page, with all that was typed, as it is.
"use strict";

const NO_ANSWER = "The server did not answer, so this may not have been done. It is not sent again until you try again.";
const question = document.getElementById("question");
let clickKey; // Kept after a lost reply, so that the server can tell that the next click repeats this one.
let isSending;

function startAfresh() {
  clickKey = crypto.getRandomValues(new Uint32Array(4)).join("-");
  isSending = false;
  document.body.ariaBusy = null;
}

async function sendForm(form, button) {
  isSending = true;
  document.body.ariaBusy = "true";
  showRefusal("");
  // getAttribute, because a field named `action` would hide `form.action`.
  const url = button?.getAttribute("formaction") ?? form.getAttribute("action") ?? location.pathname + location.search;
  let reply = new XMLHttpRequest(); // This stands for no reply, if nothing is sent.
  const watch = ({ detail }) => {
    reply = detail.xhr;
    reply.timeout = 0; // An action on a large array takes longer than a refresh may.
  };
  form.addEventListener("htmx:beforeSend", watch, { once: true });
  await htmx.ajax("post", url, {
    source: form,
    values: button?.name ? { [button.name]: button.value } : {},
    headers: { "Idempotency-Key": clickKey },
    target: "#main",
    select: "#main",
    swap: "morph",
  }).catch(() => {});
  if (reply.getResponseHeader("HX-Redirect")) return; // Further clicks are ignored while the next page loads.

  const key = clickKey;
  startAfresh();
  if (reply.getResponseHeader("HX-Retarget")) {
    if (!question.open) question.showModal();
    return question.querySelector("[autofocus]").focus();
  }
  question.close();
  if (!reply.status || reply.status >= 502) {
    clickKey = key;
    showRefusal(NO_ANSWER);
  } else if (reply.status < 400) {
    const problem = document.querySelector("main :is([role=alert], [aria-invalid=true])");
    if (problem?.role) problem.tabIndex = -1;
    problem?.focus();
  }
}

document.addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  const method = submitter?.getAttribute("formmethod") ?? form.getAttribute("method");
  if (event.defaultPrevented || method !== "post" || form.closest("header.top, [data-plain-forms]")) return;
  event.preventDefault();
  if (!isSending) sendForm(form, submitter);
});

// The second click of a double click must not answer a question that the first click brought up.
question.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());

// Back may restore the page as it was left, in the middle of `sendForm`.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  startAfresh();
  question.close();
});
startAfresh();
