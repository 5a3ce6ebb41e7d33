// The API client for one log, and a search that covers the whole log in a series of bounded requests.

const MATCHES_PER_BATCH = 100;
const MAX_MATCHES = 1000;
const MAX_HIGHLIGHTS = 10; // In one line.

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

  /** Highlights the text in the matches and in `line`, the log's marked row if there is one. */
  highlight(line) {
    const elements = this.#current?.text ? [...this.#parts.matches.children, ...(line ? [line] : [])] : [];
    CSS.highlights?.set("match", new Highlight(...elements.flatMap((one) => rangesOf(this.#current.text, one))));
  }

  /** Starts a new search. Empty text only clears the previous results. */
  start(text) {
    this.#current = { text, next: text ? 0 : null };
    this.#parts.matches.replaceChildren();
    this.highlight();
    return this.findMore();
  }

  async findMore() {
    const search = this.#current;
    const { matches, found, more } = this.#parts;
    const [shown, hadFocus] = [matches.childElementCount, document.activeElement === more];
    more.hidden = true;
    for (let fresh = 0; search.next !== null && fresh < MATCHES_PER_BATCH; ) {
      const reply = await this.#source.get("search", { text: search.text, offset: search.next }).then(
        (answer) => answer.json(),
        (error) => {
          if (search === this.#current) [found.textContent, more.hidden] = ["The search was interrupted.", false];
          throw error;
        },
      );
      if (search !== this.#current || !matches.isConnected) return;
      matches.append(...reply.matches.map(({ offset, text }) => Object.assign(this.#source.link(offset), { text })));
      [search.next, fresh] = [reply.next, fresh + reply.matches.length];
      found.textContent = `Searching… ${Math.floor((100 * reply.next) / reply.size)}%`;
      matches.hidden = !matches.childElementCount;
      this.highlight();
    }
    const count = matches.childElementCount;
    const amount = `${count}${search.next === null ? "" : " or more"} matching line${count === 1 ? "" : "s"}`;
    const isCut = search.next !== null && count >= MAX_MATCHES;
    found.textContent = search.text && amount + (isCut ? ". Search for more exact text to see later ones." : "");
    matches.hidden = !count;
    more.hidden = search.next === null || isCut;
    if (hadFocus) (matches.children[shown] ?? matches.lastElementChild)?.focus();
  }
}

/** The places where `element` shows `text`, ignoring the case of ASCII letters as the server does. */
function rangesOf(text, element) {
  const lower = (one) => one.replace(/[A-Z]+/g, (letters) => letters.toLowerCase());
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  const [content, wanted, ranges] = [lower(element.textContent), lower(text), []];
  let [node, passed] = [walker.nextNode(), 0];
  const place = (index) => {
    while (passed + node.length < index) [passed, node] = [passed + node.length, walker.nextNode()];
    return [node, index - passed];
  };
  let at = content.indexOf(wanted);
  for (; at >= 0 && ranges.length < MAX_HIGHLIGHTS; at = content.indexOf(wanted, at + wanted.length)) {
    const range = new Range();
    range.setStart(...place(at));
    range.setEnd(...place(at + wanted.length));
    ranges.push(range);
  }
  return ranges;
}
