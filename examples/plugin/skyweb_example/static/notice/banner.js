// The address is relative to this script, static/notice/banner.js, because skyweb may be served under a path.
fetch(new URL("../../api/v1/plugins/notice/latest", document.currentScript.src))
  .then((reply) => reply.json())
  .then(({ text }) => {
    if (!text) return;
    const banner = Object.assign(document.createElement("p"), { className: "notice warn", textContent: text });
    document.querySelector(".alerts").append(banner);
  });
