// Keeps a page current, and adds two shortcuts. Every page also works without it, by its links and forms.
"use strict";

const EVERY_MS = 2000;
const connection = document.getElementById("connection");
// A session's page stays on the step that it opened with, however far the session goes on.
const address = document.querySelector("[data-pin]")?.dataset.pin ?? location.href;

// Replacing a region would take away a selection in it, or a link that is half clicked.
let isPressed = false;
addEventListener("pointerdown", () => (isPressed = true));
for (const end of ["pointerup", "pointercancel", "blur"]) addEventListener(end, () => (isPressed = false));

function swap(region, fresh) {
  const selection = getSelection();
  const isInUse = isPressed || (!selection.isCollapsed && selection.containsNode(region, true));
  if (isInUse || region.isEqualNode(fresh)) return;
  const focused = region.contains(document.activeElement) && document.activeElement.getAttribute("href");
  const scrolled = [region, ...region.querySelectorAll(".wide")].map((box) => [box.scrollLeft, box.scrollTop]);
  region.replaceWith(fresh);
  [fresh, ...fresh.querySelectorAll(".wide")].forEach((box, at) => box.scrollTo(...(scrolled[at] ?? [0, 0])));
  if (focused) fresh.querySelector(`a[href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

async function refresh() {
  const regions = [...document.querySelectorAll("[data-live]")];
  const response = await fetch(address, { headers: { "Keepline-Regions": regions.map((one) => one.id).join(" ") } });
  if (response.status === 401) return "The dashboard was restarted: open its new address";
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const region of regions) {
    const fresh = page.getElementById(region.id);
    if (fresh) swap(region, fresh);
    else if ("reload" in region.dataset) location.reload();
  }
  return page.querySelector("#pending .warning") && !document.getElementById("pending")
    ? `Not updating: ${page.querySelector("#pending .warning").textContent}`
    : "";
}

async function keepCurrent() {
  if (!document.hidden) {
    connection.textContent = await refresh().catch(() => "Not updating: the dashboard does not answer");
    connection.hidden = !connection.textContent;
  }
  setTimeout(keepCurrent, document.querySelector(".waiting") ? EVERY_MS / 4 : EVERY_MS);
}
setTimeout(keepCurrent, EVERY_MS / 4);

// A click on the timeline goes to the step there. A click on an eviction shows what it took.
addEventListener("click", (event) => {
  const chart = event.target.closest(".chart svg")?.parentElement;
  if (!chart) return;
  const { head, left, right, link } = chart.dataset;
  const svg = chart.querySelector("svg");
  const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  const ref = Math.round(1 + ((x - left) / (right - left || 1)) * (head - 1));
  const target = new URL(link, location.href);
  target.searchParams.set("at", event.target.dataset.ref ?? Math.min(Math.max(ref, 1), head));
  if (event.target.dataset.ref) target.searchParams.set("tab", "eviction");
  location.assign(target);
});

addEventListener("keydown", (event) => {
  if (event.target.closest("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const item = document.querySelector("[aria-current=step]")?.parentElement;
  ({ k: item?.previousElementSibling, j: item?.nextElementSibling })[event.key]?.querySelector("a").click();
});
