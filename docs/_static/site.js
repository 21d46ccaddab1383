// All tab sets of a page switch together, so those above the reader change their height. This
// scrolls by the same amount, and so keeps the tab that was clicked under the pointer.
function keepInPlace(label) {
  const before = label.getBoundingClientRect().top;
  requestAnimationFrame(() => {
    const shift = label.getBoundingClientRect().top - before;
    window.scrollBy({ top: shift, behavior: "instant" });
  });
}

// Shows a plot at its full size, however narrow the screen is. A click or Escape closes it.
function openLarge(image) {
  const dialog = document.createElement("dialog");
  dialog.className = "large-plot";
  const close = Object.assign(document.createElement("button"), { textContent: "Close" });
  const copy = Object.assign(new Image(), { src: image.src, alt: image.alt });
  dialog.append(close, copy);
  dialog.addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

function makeOpenable(image) {
  const button = document.createElement("button");
  button.className = "plot";
  button.addEventListener("click", () => openLarge(image));
  image.replaceWith(button);
  const hint = Object.assign(document.createElement("span"), { textContent: "Open at full size" });
  button.append(image, hint);
}

// Each cell but the first of its row gets the name of its column, for when the table is stacked.
function nameColumns(table) {
  const names = [...table.querySelectorAll("thead th")].map((cell) => cell.textContent.trim());
  for (const cell of table.querySelectorAll("td:not(:first-child)")) {
    if (names[cell.cellIndex]) cell.dataset.column = names[cell.cellIndex];
  }
}

// A table is stacked if it would scroll sideways, or squeeze a sentence into a narrow column.
function fit(table) {
  table.classList.remove("stacked");
  const isSqueezed = (cell) => cell.textContent.length > 60 && cell.offsetWidth < 140;
  const isWide = table.parentElement.scrollWidth > table.parentElement.clientWidth;
  table.classList.toggle("stacked", isWide || [...table.querySelectorAll("td")].some(isSqueezed));
}

// A table in a hidden tab has no width until that tab is chosen.
function keepFitted(table) {
  let width;
  const refit = () => {
    if (width !== table.parentElement.clientWidth) fit(table);
    width = table.parentElement.clientWidth;
  };
  refit();
  window.addEventListener("resize", refit);
  document.addEventListener("change", refit);
}

document.addEventListener("DOMContentLoaded", () => {
  for (const label of document.querySelectorAll(".sd-tab-label")) {
    label.addEventListener("click", () => keepInPlace(label), { capture: true });
  }
  document.querySelectorAll("article img:not(a img, [src$='.svg'])").forEach(makeOpenable);
  for (const table of document.querySelectorAll("article table.docutils")) {
    nameColumns(table);
    keepFitted(table);
  }
});
