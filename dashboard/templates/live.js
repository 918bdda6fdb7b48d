// Keeps a page current, says when it is not, and adds two shortcuts. Every page also works by its links and forms alone.
"use strict";

const PAGE_EVERY_MS = 2000;
const HEALTH_EVERY_MS = 1000;
// With no news for this long, health is unknown and the figures are not updating, even if no request has failed.
const HEALTH_OLD_MS = 5000;
const PAGE_OLD_MS = 10000;
const GIVE_UP_MS = 30000;
const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];

// A session's page stays on the step that it opened with, however far the session goes on.
const address = document.querySelector("[data-pin]")?.dataset.pin ?? location.href;
const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// Changing a region

// It changes only the nodes that differ, so that focus, scrolling and what was opened or typed stay as they are.
function patch(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  let next = node.firstChild;
  for (const child of [...fresh.childNodes]) {
    let twin = next;
    while (twin && child.nodeType === Node.ELEMENT_NODE && !isAlike(twin, child)) twin = twin.nextSibling;
    if (twin && isAlike(twin, child)) {
      removeBetween(next, twin);
      next = twin.nextSibling;
      patch(twin, child);
    } else node.insertBefore(child, next);
  }
  removeBetween(next, null);
}

const isAlike = (one, other) =>
  one.nodeName === other.nodeName && one.id === other.id && one.classList?.[0] === other.classList?.[0];

function removeBetween(first, end) {
  for (let node = first; node !== end; ) {
    const gone = node;
    node = node.nextSibling;
    gone.remove();
  }
}

// Rows change places, so the focus follows its link's address and not its element.
function update(region, fresh) {
  const focused = document.activeElement;
  const href = region.contains(focused) && focused.getAttribute("href");
  const twins = () => all(`a[href="${CSS.escape(href)}"]`, region);
  const number = href && twins().indexOf(focused);
  patch(region, fresh);
  if (href) (twins()[number] ?? twins()[0])?.focus({ preventScroll: true });
}

// A change would spoil a selection, or put another link under a half-made click.
let isPressed = false;
addEventListener("pointerdown", (event) => (isPressed = event.button === 0));
for (const end of ["pointerup", "pointercancel", "blur"]) addEventListener(end, () => (isPressed = false));

function holdsSelection(region) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(region, true);
}

// Asking the server

// The times are this computer's. Date.now() goes on while it sleeps, which is when figures grow old unseen.
const whenMade = (age) => (age === undefined ? undefined : Date.now() - 1000 * age);
const opened = document.body.dataset;
const health = { heardAt: Date.now(), madeAt: whenMade(opened.healthAge), trouble: "" };
const figures = { heardAt: Date.now(), madeAt: whenMade(opened.figuresAge), trouble: "", isOverdue: "overdue" in opened };

class Trouble extends Error {}

async function fetchPage(source, link, patience, headers) {
  const response = await fetch(link, { headers, signal: AbortSignal.timeout(patience) });
  const text = await response.text();
  if (response.status === 401 && text.includes("keepline dashboard")) {
    throw new Trouble("the dashboard was restarted, so open its new address");
  }
  // A proxy may answer in the dashboard's place: with an error, a page to sign in on, or a copy that it kept.
  const page = new DOMParser().parseFromString(text, "text/html");
  const { sentAt } = page.body.dataset;
  if (!sentAt || sentAt === source.sentAt) {
    throw new Trouble(`the dashboard does not answer (a proxy did, with status ${response.status})`);
  }
  source.sentAt = sentAt;
  return page;
}

async function refreshHealth() {
  const page = await fetchPage(health, opened.healthLink, HEALTH_OLD_MS);
  for (const region of all("[data-health]")) update(region, page.getElementById(region.id));
  health.madeAt = whenMade(page.body.dataset.healthAge);
}

async function refreshFigures() {
  const regions = all("[data-live]");
  if (!regions.length) return;
  const page = await fetchPage(figures, address, GIVE_UP_MS, { "Keepline-Regions": regions.map((one) => one.id).join(" ") });
  const pending = page.getElementById("pending");
  // With no words of its own, the cause is among health's problems.
  if (pending && !byId("pending")) throw new Trouble(pending.querySelector(".warning")?.textContent ?? "");
  figures.isPaused = false;
  for (const region of regions) {
    const fresh = page.getElementById(region.id);
    if (!fresh) {
      if ("reload" in region.dataset) location.reload();
    } else if (!isPressed && !holdsSelection(region)) update(region, fresh);
    else if (!region.isEqualNode(fresh)) figures.isPaused = true;
  }
  figures.isOverdue = "overdue" in page.body.dataset;
  if (!figures.isPaused) figures.madeAt = whenMade(page.body.dataset.figuresAge);
}

async function keepCurrent(source, refresh, pause) {
  for (;;) {
    await new Promise((wake) => {
      source.wake = wake;
      setTimeout(wake, pause());
    });
    if (document.hidden) continue;
    try {
      await refresh();
      Object.assign(source, { heardAt: Date.now(), trouble: "", hasFailed: false });
    } catch (error) {
      source.trouble = error instanceof Trouble ? error.message : "the dashboard does not answer";
      source.hasFailed = true;
    }
    showAges();
  }
}

// Saying how old things are

function ago(time) {
  const seconds = (Date.now() - time) / 1000;
  const [unit, size] = UNITS.find(([, size]) => seconds >= size) ?? [];
  return unit ? `${Math.floor(seconds / size)} ${unit} ago` : "just now";
}

function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function showAges() {
  const isHealthOld = Boolean(health.hasFailed) || Date.now() - health.madeAt > HEALTH_OLD_MS;
  document.body.classList.toggle("is-health-old", isHealthOld);
  if (byId("checked").textContent) say(byId("checked"), `checked ${ago(health.madeAt)}`);
  if (isHealthOld) {
    say(byId("health"), "health unknown");
    byId("health").className = "pill wary";
  }

  const isSilent = Date.now() - health.heardAt > HEALTH_OLD_MS || Date.now() - figures.heardAt > PAGE_OLD_MS;
  const hasFailed = health.hasFailed || figures.hasFailed;
  const isStuck = hasFailed || isSilent || figures.isOverdue;
  const cause = hasFailed ? health.trouble || figures.trouble : "new figures have not come yet";
  const isPaused = figures.isPaused && !getSelection().isCollapsed;
  const state = isStuck ? `Not updating${cause && ": "}${cause}.` : isPaused ? "Paused where text is selected." : "";
  const age = figures.madeAt === undefined ? "" : ` The figures are from ${ago(figures.madeAt)}.`;
  const notice = byId("connection");
  say(notice, state && state + age);
  Object.assign(notice, { hidden: !state, className: isStuck ? "" : "wary" });
}

keepCurrent(health, refreshHealth, () => HEALTH_EVERY_MS);
keepCurrent(figures, refreshFigures, () => (document.querySelector(".waiting") || figures.isOverdue ? 500 : PAGE_EVERY_MS));
setInterval(showAges, 500);
showAges();
// A page that was hidden has asked for nothing meanwhile.
document.addEventListener("visibilitychange", () => {
  showAges();
  for (const source of [health, figures]) source.wake();
});

// Staying in place

// Sorting or choosing a step loads the page again, which would start at its top and with no focus.
function keepPlace(link) {
  const place = { at: Date.now(), path: location.pathname, top: scrollY, link: all("a[data-stay]").indexOf(link) };
  sessionStorage.setItem("place", JSON.stringify(place));
}

addEventListener("click", (event) => {
  const link = event.target.closest("a[data-stay], .chart a");
  if (link && !event.ctrlKey && !event.metaKey && !event.shiftKey) keepPlace(link);
});

const place = JSON.parse(sessionStorage.getItem("place"));
sessionStorage.removeItem("place");
if (place?.path === location.pathname && Date.now() - place.at < GIVE_UP_MS && !location.hash) {
  scrollTo(0, place.top);
  all("a[data-stay]")[place.link]?.focus({ preventScroll: true });
}

// Shortcuts

// A click on the timeline goes to the step there. An eviction is a link of its own.
addEventListener("click", (event) => {
  const chart = event.target.closest(".chart svg")?.parentElement;
  if (!chart || event.target.closest("a")) return;
  const { head, left, right, link } = chart.dataset;
  const svg = chart.querySelector("svg");
  const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  const ref = Math.round(1 + ((x - left) / (right - left || 1)) * (head - 1));
  const target = new URL(link, location.href);
  target.searchParams.set("at", Math.min(Math.max(ref, 1), head));
  keepPlace();
  location.assign(target);
});

addEventListener("keydown", (event) => {
  if (event.target.closest("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const item = document.querySelector("[aria-current=step]")?.parentElement;
  ({ k: item?.previousElementSibling, j: item?.nextElementSibling })[event.key]?.querySelector("a").click();
});
