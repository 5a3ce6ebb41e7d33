// Tells the server the reader's time zone, for Django admin and for times that the reader types.
document.cookie = [
  `skyweb_zone=${Intl.DateTimeFormat().resolvedOptions().timeZone}`,
  `path=${document.currentScript.dataset.path}`,
  "max-age=31536000",
  "samesite=lax",
].join("; ");
