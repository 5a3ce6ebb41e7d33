// The API client for one log, and a search that covers the whole log in a series of bounded requests.

const MATCHES_PER_BATCH = 100;
const MAX_MATCHES = 1000;

/** An error that the server explained, and that a retry will not fix. */
export class Refusal extends Error {}

export class LogSource {
  constructor({ rangeUrl, searchUrl, log, query }) {
    Object.assign(this, { urls: { range: rangeUrl, search: searchUrl }, log, query });
  }

  async get(route, parameters) {
    const reply = await fetch(`${this.urls[route]}?${this.query}&${new URLSearchParams(parameters)}`);
    if (reply.status >= 500) throw new Error(reply.statusText);
    if (reply.status === 401) throw new Refusal("You are signed out. Reload the page to sign in.");
    if (!reply.ok) throw new Refusal((await reply.json()).detail);
    return reply;
  }

  /** A link to the line that contains the byte at `offset`. */
  link(offset) {
    return Object.assign(document.createElement("a"), { href: `?log=${this.log}#at-${offset}` });
  }
}

export class Search {
  #source;
  #parts;
  #current;

  constructor(source, parts) {
    [this.#source, this.#parts] = [source, parts];
  }

  /** Starts a new search. Empty text only clears the previous results. */
  start(text) {
    this.#current = { text, next: text ? 0 : null };
    this.#parts.matches.replaceChildren();
    return this.findMore();
  }

  async findMore() {
    const search = this.#current;
    const { matches, found, more } = this.#parts;
    more.hidden = true;
    for (let fresh = 0; search.next !== null && fresh < MATCHES_PER_BATCH; ) {
      const reply = await (await this.#source.get("search", { text: search.text, offset: search.next })).json();
      if (search !== this.#current || !matches.isConnected) return;
      matches.append(...reply.matches.map(({ offset, text }) => Object.assign(this.#source.link(offset), { text })));
      [search.next, fresh] = [reply.next, fresh + reply.matches.length];
      found.textContent = `Searching… ${Math.floor((100 * reply.next) / reply.size)}%`;
      matches.hidden = !matches.childElementCount;
    }
    const count = matches.childElementCount;
    const amount = `${count}${search.next === null ? "" : " or more"} matching line${count === 1 ? "" : "s"}`;
    found.textContent = search.text && amount;
    matches.hidden = !count;
    more.hidden = search.next === null || count >= MAX_MATCHES;
  }
}
