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

document.addEventListener("DOMContentLoaded", () => {
  for (const label of document.querySelectorAll(".sd-tab-label")) {
    label.addEventListener("click", () => keepInPlace(label), { capture: true });
  }
  document.querySelectorAll("article img:not(a img)").forEach(makeOpenable);
});
