// Ranks the sections of all pages for a query. docs/_ext/section_search.py writes SECTIONS, and
// Sphinx's language_data.js has Stemmer and stopwords.
//
// A section need not hold every word, because a pasted message also holds a time, a rank and the
// names of the user's own tensors. The score is BM25, over words and over pairs of neighbours.

// What a term counts for in each place, against 1 for its first time in the text.
const WEIGHTS = { indexTerm: 5, title: 4, heading: 2.5, key: 1.8, page: 0.6 };
const PAIR = 0.6; // what a pair of words counts for, on top of its two words
const MINOR = 0.6; // the factor for a section that seldom has the answer
const SATURATION = 1.2; // BM25's k1
const LENGTH = 0.5; // BM25's b
const MOST_RESULTS = 25;
const EXCERPT_LENGTH = 220;

// The stemmer only strips regular endings. These words are replaced first, in pages and in queries.
const SAME_AS = new Map(
  Object.entries({
    broke: "break", broken: "break", built: "build", chose: "choose", chosen: "choose",
    froze: "freeze", frozen: "freeze", hung: "hang", kept: "keep", lost: "lose", ran: "run",
    sent: "send", wrote: "write", written: "write", faster: "fast", slower: "slow",
    cpus: "cpu", gpus: "gpu", dataset: "data set", datasets: "data set", finetune: "fine tune",
    finetuning: "fine tune", warmup: "warm up", multi: "several", multiple: "several",
    node: "host", nodes: "host", vs: "or", versus: "or", my: "your",
  }),
);
const WORD = /[\p{L}\p{N}]+/gu;
stopwords.delete("own"); // as in "your own data"
const stemmer = new Stemmer();
const stems = new Map();

function stem(word) {
  if (!stems.has(word)) stems.set(word, stemmer.stemWord(word));
  return stems.get(word);
}

function wordsOf(text) {
  const words = text.toLowerCase().match(WORD) ?? [];
  return words.flatMap((word) => SAME_AS.get(word)?.split(" ") ?? word);
}

// A word such as "of" counts only beside one that means more, as in "of memory".
function termsOf(text) {
  const words = wordsOf(text);
  const pairs = words.slice(1).map((word, before) => [words[before], word]);
  return [...words.map((word) => [word]), ...pairs]
    .filter((term) => !term.every((word) => stopwords.has(word)))
    .map((term) => term.map(stem).join(" "));
}

function indexed(section) {
  const terms = termsOf(section.text);
  const counts = new Map();
  for (const term of terms) counts.set(term, (counts.get(term) ?? 0) + 1);
  const name = (kind) => (text) => ({ kind, terms: [...new Set(termsOf(text))] });
  const names = [
    name(section.page ? "heading" : "title")(section.heading),
    ...section.terms.map(name("indexTerm")),
    ...section.keys.map(name("key")),
  ];
  return { section, counts, length: terms.length, names, page: termsOf(section.page) };
}

function holds({ counts, names, page }, term) {
  return counts.has(term) || page.includes(term) || names.some((name) => name.terms.includes(term));
}

const ENTRIES = SECTIONS.map(indexed);
const VOCABULARY = [...stems.keys()].sort((one, other) => one.length - other.length);
const USUAL_LENGTH = ENTRIES.reduce((sum, entry) => sum + entry.length, 0) / ENTRIES.length;

// A word that no page has may be the start of one that a page has.
function completed(word) {
  if (word.length < 3 || ENTRIES.some((entry) => holds(entry, stem(word)))) return word;
  return VOCABULARY.find((known) => known.startsWith(word)) ?? word;
}

function queryOf(text) {
  return new Set(termsOf(wordsOf(text).map(completed).join(" ")));
}

// A rare term says more than a common one.
function worthOf(term) {
  const holders = ENTRIES.filter((entry) => holds(entry, term)).length;
  const rarity = Math.log(1 + (ENTRIES.length - holders + 0.5) / (holders + 0.5));
  return term.includes(" ") ? PAIR * rarity : rarity;
}

// A name counts for more, the more of it the query holds. An index term counts only as a whole.
function scoreOfName({ kind, terms }, worth) {
  const shared = terms.filter((term) => worth.has(term));
  const share = shared.length / (terms.length || 1);
  if (kind === "indexTerm" && share < 1) return 0;
  return (WEIGHTS[kind] * shared.reduce((sum, term) => sum + worth.get(term), 0) * (1 + share)) / 2;
}

// The share of the query's words that a section holds. If the query quotes a heading or an index
// term of several words, it is a pasted message, and its other words do not matter.
function coverageOf(entry, worth) {
  const isQuoted = ({ kind, terms }) =>
    kind !== "key" && terms.length > 3 && terms.every((term) => worth.has(term));
  if (entry.names.some(isQuoted)) return 1;
  const words = [...worth.keys()].filter((term) => !term.includes(" "));
  return words.filter((word) => holds(entry, word)).length / (words.length || 1);
}

function scoreOf(entry, worth) {
  const damping = SATURATION * (1 - LENGTH + (LENGTH * entry.length) / USUAL_LENGTH);
  let score = Math.max(...entry.names.map((name) => scoreOfName(name, worth)));
  for (const [term, value] of worth) {
    const count = entry.counts.get(term) ?? 0;
    score += (value * count * (SATURATION + 1)) / (count + damping);
    if (entry.page.includes(term)) score += WEIGHTS.page * value;
  }
  return score * coverageOf(entry, worth) * (entry.section.minor ? MINOR : 1);
}

function search(query) {
  const worth = new Map([...query].map((term) => [term, worthOf(term)]));
  return ENTRIES.map((entry) => ({ ...entry.section, score: scoreOf(entry, worth) }))
    .filter((result) => result.score > 0)
    .sort((one, other) => other.score - one.score)
    .slice(0, MOST_RESULTS);
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The section's text from just before its first match, with the matches marked.
function excerptOf(text, query) {
  const matches = (word) => termsOf(word).some((term) => query.has(term));
  const first = [...text.matchAll(WORD)].find(([word]) => matches(word))?.index ?? 0;
  const start = first < EXCERPT_LENGTH / 2 ? 0 : text.lastIndexOf(" ", first - 40) + 1;
  const end = text.indexOf(" ", start + EXCERPT_LENGTH);
  const shown = (start ? "… " : "") + (end < 0 ? text.slice(start) : `${text.slice(start, end)} …`);
  const pieces = shown.split(new RegExp(`(${WORD.source})`, "u"));
  return pieces.map((piece) => (matches(piece) ? element("mark", {}, piece) : piece));
}

function itemOf({ address, page, heading, text }, query) {
  const link = element("a", { href: address }, page ? `${page} > ${heading}` : heading);
  return element("li", {}, link, element("p", { className: "context" }, ...excerptOf(text, query)));
}

document.addEventListener("DOMContentLoaded", () => {
  const text = new URLSearchParams(location.search).get("q") ?? "";
  document.querySelector("input.sidebar-search").value = text;
  const query = queryOf(text);
  const items = search(query).map((result) => itemOf(result, query));
  const none = text.trim() ? "No page has these words." : "Type into the sidebar's search box.";
  document.getElementById("search-results").append(
    items.length ? element("ul", { className: "search" }, ...items) : element("p", {}, none),
  );
});
