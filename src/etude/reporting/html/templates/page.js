// Only conveniences: the page is whole without this.
"use strict";
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const tip = Object.assign(document.createElement("div"), { id: "tip", hidden: true });
document.body.append(tip);

// Each point's place, in thousandths of the plot, and what it reads.
function pointsOf(trace) {
  const readings = trace.dataset.readings.split("|");
  const places = trace.firstChild.getAttribute("d").replace(/M[^L]*L/g, "").split(" ");
  return places.map((place, index) => {
    const [x, y] = place.split(",").map(Number);
    return { trace, x, y, reading: readings[index] };
  });
}

function nearest(points, distance) {
  return points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
}

function pick(element) {
  const run = element && [...element.classList].find((name) => name.startsWith("run-"));
  document.body.classList.toggle("picking", Boolean(run));
  for (const each of all(".run")) each.classList.toggle("picked", Boolean(run) && each.classList.contains(run));
}

function clear() {
  tip.hidden = true;
  for (const cursor of all(".cursor")) cursor.remove();
}

function show(plot, point) {
  const { trace, x, y, reading } = point, [across, value] = reading.split(";");
  const cursor = document.createElementNS(plot.namespaceURI, "circle");
  for (const [name, own] of Object.entries({ class: "cursor", cx: `${x / 10}%`, cy: `${y / 10}%`, r: 4.5 })) {
    cursor.setAttribute(name, own);
  }
  const row = document.createElement("div"), key = document.createElement("i");
  key.className = "key dots";
  for (const each of [cursor, key]) each.style.setProperty("--c", getComputedStyle(trace).getPropertyValue("--c"));
  const place = `${plot.nextSibling.textContent} ${Number(across).toLocaleString("en")}`;
  row.append(key, value === undefined ? reading : `${trace.dataset.name} ${value} at ${place}`);
  plot.append(cursor);
  tip.append(row);
}

for (const plot of all(".plot > svg")) {
  const hover = (event) => {
    const box = plot.getBoundingClientRect();
    const dx = (point) => Math.abs(box.left + (point.x * box.width) / 1000 - event.clientX);
    const far = (point) => Math.hypot(dx(point), box.top + (point.y * box.height) / 1000 - event.clientY);
    const traces = all(".trace:not(.trend, .mute, .off)", plot).filter((trace) => trace.dataset.readings);
    if (!traces.length) return;
    const loose = traces[0].classList.contains("loose");
    let found = traces.map((trace) => nearest((trace.points ??= pointsOf(trace)), loose ? far : dx));
    const one = loose || found.length > 8;
    if (one) found = [nearest(found.reverse(), far)];
    clear();
    pick(one ? found[0].trace : null);
    tip.replaceChildren();
    for (const point of found.sort((a, b) => a.y - b.y)) show(plot, point);
    tip.hidden = false;
    tip.style.left = `${Math.max(4, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${Math.max(4, event.clientY - tip.offsetHeight - 12)}px`;
  };
  plot.addEventListener("pointermove", hover);
  plot.addEventListener("pointerdown", hover);
  plot.addEventListener("pointerleave", () => (clear(), pick(null)));
}

for (const name of all("label.run, tr.run")) {
  name.addEventListener("pointerenter", () => pick(name));
  name.addEventListener("pointerleave", () => pick(null));
}
for (const box of all(".roster input")) {
  box.addEventListener("change", () => {
    for (const trace of all(`.plot .${box.value}`)) trace.classList.toggle("off", !box.checked);
  });
}
const nav = document.querySelector("header").appendChild(document.createElement("nav"));
for (const heading of all("h2")) {
  nav.append(Object.assign(document.createElement("a"), { href: `#${heading.parentNode.id}`, text: heading.textContent }));
}
addEventListener("scroll", clear);
addEventListener("beforeprint", () => all("details").forEach((each) => (each.open = true)));
