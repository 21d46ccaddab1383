// Puts the matching entry of the troubleshooting page first in the search results.
//
// Sphinx finds a page only if it holds every word of the query. A pasted message never passes that
// test, because it also holds a time, a rank and the names of the user's own tensors.

const TROUBLESHOOTING = "docs/how-to/troubleshooting";

function simplified(text) {
  return text.toLowerCase().replace(/[‘’]/g, "'").replace(/\s+/g, " ").trim();
}

// An ellipsis in a phrase stands for any text. "stall" matches "stalled", but not "install".
function holds(query, phrase) {
  return simplified(phrase)
    .split("…")
    .every((part) => new RegExp(`(^|\\W)${_escapeRegExp(part.trim())}`).test(query));
}

// Each heading and each index entry of the page, as [phrase, anchor].
function* phrasesOf(table, page) {
  for (const [phrase, places] of Object.entries(table)) {
    for (const [file, anchor] of places) {
      if (file === page && anchor) yield [phrase, anchor];
    }
  }
}

// The best entry comes last, as in Sphinx's own results. A longer phrase is a better match.
function troubleshootingResults(query) {
  const index = Search._index;
  const page = index.docnames.indexOf(TROUBLESHOOTING);
  const headings = [...phrasesOf(index.alltitles, page)];
  const titleOf = new Map(headings.map(([title, anchor]) => [anchor, title]));
  const matches = [...headings, ...phrasesOf(index.indexentries, page)]
    .filter(([phrase]) => holds(simplified(query), phrase))
    .sort(([one], [other]) => other.length - one.length);
  const anchors = new Set(matches.map(([, anchor]) => anchor));
  return [...anchors].reverse().map((anchor) => {
    const title = `${index.titles[page]} > ${titleOf.get(anchor)}`;
    return [TROUBLESHOOTING, title, `#${anchor}`, null, 1000, index.filenames[page], "title"];
  });
}

document.addEventListener("DOMContentLoaded", () => {
  if (typeof Search === "undefined") return; // only the search page loads it
  const sphinxSearch = Search._performSearch;
  Search._performSearch = (query, ...terms) => {
    const first = troubleshootingResults(query);
    const isListed = ([page, , anchor]) =>
      page === TROUBLESHOOTING && first.some((result) => result[2] === anchor);
    const others = sphinxSearch(query, ...terms).filter((result) => !isListed(result));
    return [...others, ...first];
  };
});
