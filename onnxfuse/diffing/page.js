"use strict";

const byId = (id) => document.getElementById(id);
const tabs = [...document.querySelectorAll("[role=tab]")];
const listOf = (tab) => byId(tab.getAttribute("aria-controls"));
const visible = (list) => [...list.children].filter((entry) => !entry.hidden);
const search = byId("search");
let list = null;
let chosen = null;

// Details wait in templates, so the browser lays out only the one that is shown.
function choose(entry) {
  chosen?.removeAttribute("aria-selected");
  chosen = entry;
  entry?.setAttribute("aria-selected", "true");
  list.setAttribute("aria-activedescendant", entry?.id ?? "");
  byId("empty").hidden = Boolean(entry);
  const parts = entry ? [entry.querySelector("template").content.cloneNode(true)] : [];
  byId("detail").replaceChildren(...parts);
}

function openTab(wanted) {
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab === wanted);
    tab.tabIndex = tab === wanted ? 0 : -1;
    listOf(tab).hidden = tab !== wanted;
  }
  list = listOf(wanted);
  choose(visible(list)[0]);
}

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const tab of tabs) {
    for (const entry of listOf(tab).children) {
      entry.words ??= `${entry.textContent} ${entry.dataset.words}`.toLowerCase();
      entry.hidden = !words.every((word) => entry.words.includes(word));
    }
    tab.lastChild.textContent = visible(listOf(tab)).length.toLocaleString("en");
  }
  if (!chosen || chosen.hidden) choose(visible(list)[0]);
}

function move(step) {
  const entries = visible(list);
  choose(entries[Math.max(0, Math.min(entries.indexOf(chosen) + step, entries.length - 1))]);
  chosen?.scrollIntoView({ block: "nearest" });
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const { key, target } = event;
  const tab = tabs.indexOf(target);
  const turn = { ArrowLeft: -1, ArrowRight: 1 }[key];
  const step = {
    ...(target.closest("nav") && { ArrowUp: -1, ArrowDown: 1 }),
    ...(target === list && { Home: -Infinity, End: Infinity }),
    ...(target !== search && { k: -1, j: 1 }),
  }[key];
  if (step) {
    move(step);
  } else if (turn && tab >= 0) {
    const next = tabs.at((tab + turn) % tabs.length);
    openTab(next);
    next.focus();
  } else if (key === "/" && target !== search) {
    search.focus();
  } else {
    return;
  }
  event.preventDefault();
}

byId("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || preferred) === "dark" ? "light" : "dark";
});

if (tabs.length) {
  for (const tab of tabs) {
    tab.addEventListener("click", () => openTab(tab));
    listOf(tab).addEventListener("click", ({ target }) => choose(target.closest("li") ?? chosen));
  }
  search.addEventListener("input", filter);
  document.addEventListener("keydown", onKey);
  openTab(tabs[0]);
}
