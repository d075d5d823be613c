// The search page. Whatever comes from the server or the address bar is set as text, never as markup.

const NUM_RESULTS = 48;
const FILTER_PREFIX = "where.";
const $ = (selector, inside = document) => inside.querySelector(selector);

let about = null; // what GET /about said
let hits = []; // in re-ranked order, each with its card
let running = new AbortController(); // of the latest search and its pictures
let opened = null; // the hit in the larger view

async function request(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: response.statusText }));
  throw Object.assign(new Error(detail), { status: response.status });
}

function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function showNotice(title, text, { isError = false, remedy = null, asksForKey = false } = {}) {
  replaceHits([]);
  $("#status").textContent = "";
  Object.assign($("#notice"), { hidden: false, className: isError ? "error" : "" });
  $("#notice h2").textContent = title;
  $("#notice p").textContent = text;
  Object.assign($("#remedy"), { hidden: !remedy, textContent: remedy?.label ?? "", onclick: remedy?.action });
  $("#unlock").hidden = !asksForKey;
}

function showError(error) {
  if (error.name === "AbortError") return;
  if (error.status === 401) {
    const text = sessionStorage.getItem("key") ? "That key was refused. Enter another." : "Enter it to search.";
    showNotice("This server needs its API key", text, { asksForKey: true });
    return $("#key").focus();
  }
  const text = error.status ? error.message : "The server cannot be reached. Check that it is still running.";
  showNotice("The search failed", text, { isError: true, remedy: { label: "Try again", action: start } });
}

// Pictures are fetched by script, since an <img> cannot send the API key.
async function pictureOf(hit, size) {
  const response = await request(`pictures/${size}?${new URLSearchParams({ id: hit.id })}`, { signal: running.signal });
  return URL.createObjectURL(await response.blob());
}

function nameOf(hit) {
  const [, title] = Object.entries(hit.metadata).find(([column]) => /title|name|caption/i.test(column)) ?? [];
  return [title ?? hit.item ?? String(hit.id).split(/[\\/]/).at(-1)].flat()[0];
}

const percent = (probability) => (probability < 0.005 ? "<1%" : `${Math.round(100 * probability)}%`);
const isFirstStage = () => $("#order :checked").value === "first";
const inOrder = () => (isFirstStage() ? hits.toSorted((a, b) => a.rank_before - b.rank_before) : hits);

function replaceHits(found) {
  for (const hit of hits) for (const url of [hit.small, hit.large]) if (url) URL.revokeObjectURL(url);
  hits = found;
  hits.forEach((hit, place) => {
    hit.rank = place + 1;
    hit.card = $("#card").content.firstElementChild.cloneNode(true);
    Object.assign($(".name", hit.card), { textContent: nameOf(hit), title: nameOf(hit) });
    if (hit.probability !== null) {
      Object.assign($(".chance", hit.card), { textContent: percent(hit.probability), title: "Probability of a match" });
    }
    $("button", hit.card).onclick = () => showDetail(hit);
    pictureOf(hit, "small").then(
      (url) => ($("img", hit.card).src = hit.small = url),
      () => ($(".frame", hit.card).textContent = "No preview"),
    );
  });
  $("#results").ariaBusy = "false";
  drawOrder();
}

function drawOrder() {
  for (const hit of hits) {
    const gain = hit.rank_before - hit.rank;
    const move = isFirstStage() ? `re-ranked ${hit.rank}` : `was ${hit.rank_before}`;
    $(".rank", hit.card).textContent = isFirstStage() ? hit.rank_before : hit.rank;
    $(".move", hit.card).textContent = gain ? `${gain > 0 ? "▲" : "▼"} ${move}` : "";
    $(".move", hit.card).className = `move ${gain > 0 ? "up" : "down"}`;
  }
  $("#results").replaceChildren(...inOrder().map((hit) => hit.card));
}

// Each card slides from its old place to its new one, which shows what re-ranking moved.
function switchOrder() {
  const before = hits.map((hit) => hit.card.getBoundingClientRect());
  drawOrder();
  if (matchMedia("(prefers-reduced-motion: reduce)").matches) return;
  hits.forEach(({ card }, place) => {
    const now = card.getBoundingClientRect();
    const translate = [`${before[place].x - now.x}px ${before[place].y - now.y}px`, "0 0"];
    card.animate({ translate }, { duration: 450, easing: "ease-in-out" });
  });
}

async function showDetail(hit) {
  opened = hit;
  const facts = [
    ["Rank", about.reranks ? `${hit.rank}, and ${hit.rank_before} in the first stage` : hit.rank],
    ["Probability", hit.probability === null ? null : percent(hit.probability)],
    ["Trained model applied", about.reranks ? percent(hit.applied_fraction) : null],
    ["Score", hit.score.toFixed(4)],
    ...Object.entries(hit.metadata),
    [hit.path ? "File" : "Id", hit.id],
  ].filter(([, value]) => value !== null);
  $("#name").textContent = $("#detail img").alt = nameOf(hit);
  $("dl").replaceChildren(...facts.flatMap(([name, value]) => [element("dt", name), element("dd", [value].flat().join("; "))]));
  $("#previous").disabled = hit === inOrder()[0];
  $("#next").disabled = hit === inOrder().at(-1);
  $("#detail img").src = hit.small ?? "data:,";
  if (!$("#detail").open) $("#detail").showModal();
  hit.large ??= await pictureOf(hit, "large").catch(() => undefined); // without it, the small picture stays
  if (opened === hit && hit.large) $("#detail img").src = hit.large;
}

function step(by) {
  const hit = inOrder()[inOrder().indexOf(opened) + by];
  if (hit) showDetail(hit);
}

const menus = () => [...document.querySelectorAll("#filters select")];

function drawFilters(chosen) {
  const all = Object.entries(about.filters).map(([column, values]) => {
    const menu = element("select", "", { name: column, ariaLabel: column, onchange: submit });
    menu.append(new Option(`Any ${column}`, ""), ...values.map((value) => new Option(value, value)));
    menu.value = values.find((value) => value === chosen.get(FILTER_PREFIX + column)) ?? "";
    return menu;
  });
  $("#filters").replaceChildren(...all);
}

async function search() {
  running.abort();
  const { signal } = (running = new AbortController());
  const query = $("#query").value.trim();
  const set = menus().filter((menu) => menu.classList.toggle("set", menu.value !== ""));
  document.title = query ? `${query} · Image search` : "Image search";
  if (!query) return showNotice(`Search ${about.images.toLocaleString("en")} images`, "Describe what the picture shows.");
  $("#results").ariaBusy = "true";
  $("#status").textContent = "Searching…";
  const where = Object.fromEntries(set.map((menu) => [menu.name, menu.value]));
  const began = performance.now();
  const body = JSON.stringify({ query, where, limit: NUM_RESULTS, top_k: NUM_RESULTS });
  const found = (await (await request("search", { method: "POST", body, signal })).json()).hits;
  if (!found.length) {
    const action = () => (set.forEach((menu) => (menu.value = "")), submit());
    return showNotice("Nothing found", "No image passes all these filters.", { remedy: { label: "Clear the filters", action } });
  }
  $("#notice").hidden = true;
  replaceHits(found);
  const moved = about.reranks ? ` Re-ranking moved ${hits.filter((hit) => hit.rank !== hit.rank_before).length}.` : "";
  $("#status").textContent = `${hits.length} result${hits.length > 1 ? "s" : ""} in ${Math.round(performance.now() - began)} ms.${moved}`;
}

// The address holds the search, so that it can be shared, reloaded and gone back to.
function submit(event) {
  event?.preventDefault();
  const filters = menus().filter((menu) => menu.value).map((menu) => [FILTER_PREFIX + menu.name, menu.value]);
  const address = `?${new URLSearchParams([["q", $("#query").value], ...filters])}`;
  if (address !== location.search) history.pushState(null, "", address);
  (about ? search() : start()).catch(showError);
}

async function start() {
  try {
    const chosen = new URLSearchParams(location.search);
    $("#query").value = chosen.get("q") ?? $("#query").value;
    about = await (await request("about")).json();
    $("#order").hidden = !about.reranks;
    drawFilters(chosen);
    await search();
  } catch (error) {
    showError(error);
  }
}

$("#search").onsubmit = submit;
$("#order").onchange = switchOrder;
$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("#key").value.replace(/[^!-~]/g, "")); // a header can hold nothing else
  start();
};
$("#previous").onclick = () => step(-1);
$("#next").onclick = () => step(1);
$("#close").onclick = () => $("#detail").close();
$("#detail").onclick = (event) => {
  if (event.target === $("#detail")) $("#detail").close(); // a click on the backdrop
};
addEventListener("keydown", ({ key }) => {
  if ($("#detail").open && key.match(/^Arrow(Left|Right)$/)) step(key === "ArrowLeft" ? -1 : 1);
});
onpopstate = () => {
  $("#query").value = "";
  start();
};
start();
