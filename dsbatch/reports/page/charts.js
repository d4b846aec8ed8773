"use strict";

const MIB = 2 ** 20;
const COLOURS = ["#2a78d6", "#e07b1a", "#1f9d6b", "#b455b8", "#c9434a", "#8a7a1e", "#1ba3b8"];
const SHAPES = new Set(["svg", "line", "circle", "path", "rect", "text"]);
const colour = (number) => COLOURS[number % COLOURS.length];
const figure = (value) => Number(value.toPrecision(Math.abs(value) >= 1000 ? 6 : 3)).toLocaleString("en");
const bytes = (amount) =>
  amount >= 10240 * MIB ? `${(amount / 1024 / MIB).toFixed(1)} GiB` : `${Math.round(amount / MIB)} MiB`;

function add(parent, tag, attributes = {}, text = "") {
  const node = SHAPES.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

function keyed(parent, tag, fill, text) {
  const node = add(parent, tag);
  add(node, "span", { class: "swatch", style: `background: ${fill}` });
  node.append(text);
  return node;
}

function explain(node, textAt) {
  const tip = document.getElementById("tip");
  const show = (event) => {
    const box = node.getBoundingClientRect();
    const [x, y] = [event.clientX ?? box.right, event.clientY ?? box.bottom];
    tip.textContent = textAt(x);
    tip.hidden = false;
    tip.style.left = `${Math.max(0, Math.min(x + 12, innerWidth - tip.offsetWidth - 8))}px`;
    tip.style.top = `${Math.max(0, Math.min(y + 12, innerHeight - tip.offsetHeight - 8))}px`;
  };
  for (const name of ["pointermove", "pointerdown", "focus"]) node.addEventListener(name, show);
  for (const name of ["pointerleave", "blur"]) node.addEventListener(name, () => (tip.hidden = true));
}

const extent = (values) => values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);

// An axis has `values` and a `label`. Its ticks are round in its `unit`, and at least `minStep` apart.
function scale({ values, unit = 1, minStep = 0 }, from, to, count) {
  const [low, high] = extent(values);
  const margin = (high - low || Math.abs(high) || 1) * 0.06;
  const span = high - low + 2 * margin;
  const power = 10 ** Math.floor(Math.log10(span / unit / count)) * unit;
  const step = Math.max(minStep, [1, 2, 5, 10].find((times) => times * power * count >= span) * power);
  const first = Math.ceil((low - margin) / step);
  const ticks = Array.from({ length: count + 1 }, (_, number) => (first + number) * step);
  const at = (value) => from + ((value - low + margin) / span) * (to - from);
  return Object.assign(at, { ticks: ticks.filter((tick) => tick <= high + margin) });
}

const memoryAxis = (values) => ({ values, label: bytes, minStep: MIB, unit: extent(values)[1] > 10240 * MIB ? 1024 * MIB : MIB });

function chart(parent, title, height, across, up) {
  add(parent, "h3", {}, title);
  const width = Math.max(320, parent.clientWidth);
  const svg = add(parent, "svg", { viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": title });
  const x = scale(across, 72, width - 28, Math.floor(width / 100));
  const y = scale(up, height - 24, 8, Math.floor(height / 36));
  for (const tick of x.ticks) {
    add(svg, "text", { x: x(tick), y: height - 6, "text-anchor": "middle" }, across.label(tick));
  }
  for (const tick of y.ticks) {
    add(svg, "line", { class: "grid", x1: 72, x2: width - 28, y1: y(tick), y2: y(tick) });
    add(svg, "text", { x: 66, y: y(tick) + 4, "text-anchor": "end" }, up.label(tick));
  }
  return { svg, x, y, width, height };
}

function stairs({ svg, x, y }, pairs, stroke, dashes = "none") {
  const d = pairs.map(([a, b], number) => (number ? `H${x(a)}V${y(b)}` : `M${x(a)} ${y(b)}h0`)).join("");
  const style = { stroke, "stroke-width": 2, "stroke-linecap": "round", "stroke-dasharray": dashes };
  add(svg, "path", { d, fill: "none", ...style });
}
