"use strict";
// The page is complete without this. It adds the filter, and opens what the map points at.

function reveal(id) {
  const target = document.getElementById(id);
  for (let node = target; node; node = node.parentElement.closest("details")) {
    node.hidden = false;
    node.open = true;
  }
  target?.scrollIntoView({ block: "center" });
}

function filter(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const heading = (node) => node.firstElementChild.textContent.toLowerCase();
  const matches = (text) => words.every((word) => text.includes(word));
  const files = [...document.querySelectorAll(".file")];
  for (const file of files) {
    const path = file.querySelector(".path").textContent.toLowerCase();
    const findings = [...file.querySelectorAll(".finding")];
    for (const finding of findings) finding.hidden = !matches(`${path} ${heading(finding)}`);
    file.hidden = !matches(path) && findings.every((finding) => finding.hidden);
  }
  const left = files.filter((file) => !file.hidden);
  if (words.length && left.length <= 10) for (const file of left) file.open = true;
}

const box = document.getElementById("filter");
if (box) {
  box.hidden = false;
  box.addEventListener("input", () => filter(box.value));
}
addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (link) reveal(link.getAttribute("href").slice(1));
});
if (location.hash) reveal(location.hash.slice(1));
