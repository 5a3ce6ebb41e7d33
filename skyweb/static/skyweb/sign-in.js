// Adds the #fragment of the link that was opened to `next`. The browser keeps it through the redirect to this page, but
// never sends it to the server.
"use strict";

const next = document.querySelector("input[name=next]");
if (!next.value.includes("#")) next.value += location.hash;
const singleSignOn = document.getElementById("single-sign-on");
if (singleSignOn) singleSignOn.search = new URLSearchParams({ next: next.value });
