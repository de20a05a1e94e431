"use strict";
// User-supplied text is only ever inserted as a text node or an attribute value.
const { runs, images, differences } = JSON.parse(document.getElementById("content").textContent,
  // Objects have no prototype, so that a metric named "constructor" or "toString" is an ordinary key.
  (key, value) => value && typeof value === "object" && !Array.isArray(value) ? Object.setPrototypeOf(value, null) : value);
const COLORS = ["#2f6fed", "#e8590c", "#12a174", "#a347d6", "#d6336c", "#b08900", "#0c9bb5", "#7b8494"];
const HEADLINE_SCORES = ["Bleu_4", "CIDEr", "ROUGE_L", "METEOR", "perplexity", "i2t_R@1", "t2i_R@1"];
const CURVE_NAMES = ["train/loss", "train/reward", "val/CIDEr", "val/Bleu_4", "val/perplexity", "val/recall_sum"];
const PAGE_SIZE = 48;
const getElement = (id) => document.getElementById(id);
const getColor = (runIndex) => COLORS[runIndex % COLORS.length];
const formatNumber = (value) => value.toFixed(Math.abs(value) < 10 ? 3 : 1);
const formatInterval = (interval) => interval.map(formatNumber).join(" to ");

function fillElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}
const createHtml = (tag, attributes, ...children) => fillElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
  fillElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const createRunMarker = (runIndex) => createHtml("span", { class: "dot", style: `background:${getColor(runIndex)}` });
const createRunLabel = (run, runIndex) => createHtml("span", {}, createRunMarker(runIndex), run.name);

function fillTable(id, rows) {
  const header = createHtml("tr", {}, createHtml("th", {}),
    ...runs.map((run, runIndex) => createHtml("th", {}, createRunLabel(run, runIndex))));
  getElement(id).append(header, ...rows.map((row) => createHtml("tr", {}, ...row.map((cell) => createHtml("td", {}, cell)))));
}

function createScoreTile(name) {
  // A bar's axis extends to at least 1. Perplexity has no natural scale, so it has bars only when runs are compared.
  const isBarHidden = name === "perplexity" && runs.length < 2;
  const axisMaximum = Math.max(1, ...runs.map((run) => run.intervals[name]?.[1] ?? run.scores[name] ?? 0));
  const scaleX = (value) => `${(100 * value) / axisMaximum}%`;
  const rows = runs.map((run, runIndex) => {
    const value = run.scores[name], interval = run.intervals[name];
    if (value === undefined) return null;
    const bar = createSvg("svg", { height: 10, visibility: isBarHidden ? "hidden" : "visible" },
      createSvg("line", { class: "rule", x1: 0, x2: "100%", y1: 5, y2: 5, "stroke-width": 10 }),
      createSvg("rect", { width: scaleX(value), height: 10, rx: 2, fill: getColor(runIndex) }),
      interval && createSvg("line",
        { x1: scaleX(interval[0]), x2: scaleX(interval[1]), y1: 5, y2: 5, stroke: "currentColor", "stroke-width": 2 }));
    const note = [interval && formatInterval(interval), runs.length > 1 && run.name].filter(Boolean).join(" · ");
    return createHtml("div", { class: "measure" },
      createHtml("b", {}, formatNumber(value)), bar, createHtml("span", { class: "muted" }, note));
  });
  return createHtml("div", { class: "tile" }, createHtml("h3", {}, name), ...rows);
}

// Returns ascending ticks that cover `values`, in about three steps of 1, 2 or 5 times a power of ten.
function computeTicks(values) {
  const minimum = Math.min(...values), maximum = Math.max(...values);
  const targetStep = (maximum - minimum || 1) / 3, magnitude = 10 ** Math.floor(Math.log10(targetStep));
  const step = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= targetStep);
  const first = Math.floor(minimum / step) * step, stepCount = Math.max(1, Math.ceil((maximum - first) / step));
  return Array.from({ length: stepCount + 1 }, (_, index) => first + index * step);
}

function createCurveTile(name) {
  const curves = runs.map((run) => run.curves[name] ?? []), points = curves.flat();
  const lastEpoch = Math.max(...points.map(([epoch]) => epoch)), ticks = computeTicks(points.map(([, value]) => value));
  const scaleX = (epoch) => 38 + (212 * epoch) / (lastEpoch || 1);
  const scaleY = (value) => 112 - (104 * (value - ticks[0])) / (ticks.at(-1) - ticks[0]);
  const chart = createSvg("svg", { viewBox: "0 0 254 130", role: "img", "aria-label": name });
  for (const tick of ticks) {
    chart.append(
      createSvg("line", { class: "rule", x1: 38, x2: 250, y1: scaleY(tick), y2: scaleY(tick) }),
      createSvg("text", { x: 33, y: scaleY(tick) + 3, "text-anchor": "end" }, String(+tick.toPrecision(6))));
  }
  for (const [fraction, anchor] of [[0, "start"], [0.5, "middle"], [1, "end"]]) {
    const label = fraction ? String(+(fraction * lastEpoch).toFixed(1)) : "epoch 0";
    chart.append(createSvg("text", { x: scaleX(fraction * lastEpoch), y: 127, "text-anchor": anchor }, label));
  }
  curves.forEach((curve, runIndex) => {
    const run = runs[runIndex], color = getColor(runIndex);
    const coordinates = curve.map(([epoch, value]) => `${scaleX(epoch)},${scaleY(value)}`).join(" ");
    chart.append(createSvg("polyline", { points: coordinates, fill: "none", stroke: color, "stroke-width": 1.6 }));
    if (curve.length && run.epoch !== null) {
      const x = scaleX(run.epoch), tooltip = createSvg("title", {}, `${run.name}: the model that was scored`);
      chart.append(createSvg("line", { x1: x, x2: x, y1: 8, y2: 112, stroke: color, "stroke-dasharray": "2 3" }, tooltip));
    }
    for (const [epoch, value] of curve.length <= 40 ? curve : []) {
      const tooltip = createSvg("title", {}, `${run.name}, epoch ${+epoch.toFixed(2)}: ${formatNumber(value)}`);
      chart.append(createSvg("circle", { cx: scaleX(epoch), cy: scaleY(value), r: 2.6, fill: color }, tooltip));
    }
  });
  return createHtml("div", { class: "tile" }, createHtml("h3", {}, name), chart);
}

function createCaption(entry, runIndex, overlay) {
  const words = entry.caption.split(" ").map((text, index) => {
    const word = createHtml("span", { class: "word" }, text), uncertainty = entry.uncertainties?.[index];
    if (uncertainty) {
      const [data, model] = uncertainty;
      word.title = `uncertainty in nats: data ${formatNumber(data)}, model ${formatNumber(model)}`;
      word.style.background = `rgb(232 89 12 / ${Math.min(0.55, (0.55 * model) / runs[runIndex].uncertainty_scale)})`;
    }
    return word;
  });
  const highlightBox = (box) => {
    overlay.hidden = !box;
    words.forEach((word, index) => word.classList.toggle("highlighted", String(entry.boxes[index]) === String(box)));
    if (box) overlay.style.inset = [box[1], 100 - box[2], 100 - box[3], box[0]].map((edge) => `${edge}%`).join(" ");
  };
  entry.boxes?.forEach((box, index) => {
    words[index].tabIndex = 0;
    words[index].onmouseenter = words[index].onfocus = () => highlightBox(box);
    words[index].onmouseleave = words[index].onblur = () => highlightBox(null);
  });
  const scoreName = getElement("sort").value, score = entry.scores[scoreName];
  return createHtml("p", { class: "caption" },
    score !== undefined && createHtml("span", { class: "score", title: scoreName }, formatNumber(score)),
    runs.length > 1 && createRunMarker(runIndex), ...words.flatMap((word) => [word, " "]));
}

function createCard(image) {
  const overlay = createHtml("div", { class: "region", hidden: "" });
  const photo = image.thumbnail
    ? createHtml("div", { class: "photo", style: `width:min(100cqw, ${100 * image.aspect}cqh)` },
      createHtml("img", { src: `data:image/jpeg;base64,${image.thumbnail}`, alt: image.name }), overlay)
    : "The image cannot be read.";
  return createHtml("article", { class: "card" },
    createHtml("div", { class: "frame" }, photo),
    ...image.entries.map((entry, runIndex) => entry && createCaption(entry, runIndex, overlay)),
    createHtml("details", getElement("references").value ? { open: "" } : {},
      createHtml("summary", {}, `References · ${image.name}`),
      createHtml("ul", {}, ...image.references.map((text) => createHtml("li", {}, text)))));
}

let filteredImages = [];
function appendPage() {
  const cardCount = getElement("cards").children.length;
  getElement("cards").append(...filteredImages.slice(cardCount, cardCount + PAGE_SIZE).map(createCard));
  getElement("more").hidden = cardCount + PAGE_SIZE >= filteredImages.length;
}

function updateGallery() {
  const [runIndex, scoreName, order, minimum, maximum, text] =
    ["run", "sort", "order", "minimum", "maximum", "text"].map((id) => getElement(id).value);
  const getScore = (image) => image.entries[runIndex]?.scores[scoreName], query = text.trim().toLowerCase();
  const isInRange = (score) => score >= (minimum === "" ? -Infinity : +minimum) && score <= (maximum === "" ? Infinity : +maximum);
  const containsQuery = (field) => field.toLowerCase().includes(query);
  filteredImages = images
    .filter((image) => isInRange(getScore(image)))
    .filter((image) => [image.name, image.entries[runIndex].caption, ...image.references].some(containsQuery))
    .sort((a, b) => order * (getScore(a) - getScore(b)));
  getElement("count").textContent = `${filteredImages.length} of ${images.length} images.`;
  getElement("cards").replaceChildren();
  appendPage();
}

function formatScore(run, name) {
  if (!(name in run.scores)) return "";
  return formatNumber(run.scores[name]) + (run.intervals[name] ? ` (${formatInterval(run.intervals[name])})` : "");
}

const collectKeys = (objects) => [...new Set(objects.flatMap(Object.keys))];
const scoreNames = collectKeys(runs.map((run) => run.scores)), curveNames = collectKeys(runs.map((run) => run.curves));
const entries = images.flatMap((image) => image.entries).filter(Boolean);
getElement("title").append(...runs.map(createRunLabel));
getElement("subtitle").textContent = [...new Set(runs.map((run) => run.measured_on))].join(" ");
getElement("headline").append(...HEADLINE_SCORES.filter((name) => scoreNames.includes(name)).map(createScoreTile));
fillTable("all-scores", scoreNames.map((name) => [name, ...runs.map((run) => formatScore(run, name))]));
fillTable("differences", differences);
getElement("curves").append(...CURVE_NAMES.filter((name) => curveNames.includes(name)).map(createCurveTile));
getElement("scores").hidden = !scoreNames.length;
getElement("settings").hidden = !differences.length;
getElement("training").hidden = !getElement("curves").children.length;
getElement("gallery").hidden = !images.length;
getElement("run").append(...runs.map((run, runIndex) =>
  images.some((image) => image.entries[runIndex]) ? createHtml("option", { value: runIndex }, run.name) : ""));
getElement("run").parentNode.hidden = runs.length < 2;
getElement("sort").append(...collectKeys(entries.map((entry) => entry.scores)).map((name) => createHtml("option", {}, name)));
getElement("hint").textContent = [
  entries.some((entry) => entry.boxes) && "Hover over a word to highlight its region.",
  entries.some((entry) => entry.uncertainties) && "The more orange a word, the more the model's samples disagree on it.",
].filter(Boolean).join(" ");
getElement("controls").oninput = updateGallery;
getElement("controls").onsubmit = (event) => event.preventDefault();
getElement("more").onclick = appendPage;
updateGallery();
