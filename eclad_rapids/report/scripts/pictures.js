// A case's picture with its outlines, large or as a tile. The pixels themselves are never changed.

const OUTLINES_AT_FIRST = 3;
let clipPaths = 0;

function colourOf(concept) {
  return data.colours[wholeOf(concept)];
}

function swatch(concept) {
  const element = make("span", { className: "swatch" });
  element.style.background = colourOf(concept);
  return element;
}

/** Return an element that says a concept's title, and follows when it is renamed. */
function liveTitle(concept) {
  return make("span", { "data-title": concept }, titleOf(concept));
}

function conceptsIn(item) {
  return unique(item.concepts.map(wholeOf));
}

/** Choose what to outline if the reader has asked for no concept. */
function mainConceptsIn(item) {
  const matter = item.concepts.filter((concept) => conceptByNumber.get(concept).matters);
  return unique(matter.map(wholeOf)).slice(0, OUTLINES_AT_FIRST);
}

function svgElement(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

/** Draw over the part of a picture that the model saw. No label goes there, since it would look like a tag. */
function overlay(item, concepts, withEvidence) {
  const [top, left, bottom, right] = item.window.map((edge) => 100 * edge);
  const layer = make("span", { className: "overlay", "aria-hidden": "true" });
  layer.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  layer.classList.toggle("cropped", isCropped(item));
  if (withEvidence) layer.append(make("img", { className: "evidence", src: item.evidence, alt: "" }));
  const viewBox = `0 0 ${2 * data.grid[1]} ${2 * data.grid[0]}`;
  const lines = svgElement("svg", { viewBox, preserveAspectRatio: "none" });
  layer.append(lines);
  if (item.found) lines.append(...["found-edge", "found"].map((kind) => svgElement("path", { d: item.found, class: kind })));
  for (const kind of ["misses", "alarms"].filter((each) => item[each])) {
    lines.append(...["found-edge", kind].map((name) => svgElement("path", { d: item[kind], class: name })));
  }
  for (const outline of item.outlines.filter((each) => concepts.includes(wholeOf(each.concept)))) {
    lines.append(...outlineShapes(outline));
  }
  return layer;
}

/** Draw a line outside a region, where it hides no thin crack. A large one gets a band inside too. */
function outlineShapes({ concept, path, isLarge }) {
  const stroke = (kind, clip) =>
    svgElement("path", { d: path, class: kind, stroke: colourOf(concept), "clip-path": `url(#${clip.id})` });
  const outside = clipPath(`M-99 -99H99999V99999H-99z${path}`);
  const shapes = [outside, stroke("edge", outside), stroke("outline", outside)];
  if (!isLarge) return shapes;
  const inside = clipPath(path);
  return [inside, stroke("band", inside), ...shapes];
}

function clipPath(path) {
  const clip = svgElement("clipPath", { id: `clip-${clipPaths++}` });
  clip.append(svgElement("path", { d: path, "clip-rule": "evenodd" }));
  return clip;
}

function isCropped(item) {
  const [top, left, bottom, right] = item.window;
  return Math.max(top, left, 1 - bottom, 1 - right) > 0.005;
}

function picture(item, layer) {
  const image = make("img", { src: item.src, alt: item.name, draggable: false });
  const element = make("span", { className: "picture" }, image, layer);
  element.style.setProperty("--ratio", item.size[0] / item.size[1]);
  return element;
}

function answerOf(item) {
  const outcome = data.words.outcomes[item.outcome];
  if (item.errorCounts) return `${outcome}: ${item.errorCounts}`;
  const isQuoted = item.predicted && (item.outcome === "wrong" || data.words.showsEveryAnswer);
  const said = isQuoted && `${outcome ? "said" : "Said"} “${item.predicted}”`;
  return [[outcome, said].filter(Boolean).join(": "), item.confidence].filter(Boolean).join(", ");
}

/** Make a button that opens a case in the viewer, from where one steps through `items`. */
function tile(item, items, concept) {
  const concepts = concept === undefined ? mainConceptsIn(item) : [wholeOf(concept)];
  const element = button("", () => openViewer(items, items.indexOf(item), concept));
  element.className = `tile ${item.outcome}`;
  element.title = item.name;
  element.append(
    make("span", { className: "frame" }, picture(item, overlay(item, concepts, false))),
    make("strong", {}, item.label ?? item.name.split("/").pop()),
    make("span", { className: "said" }, answerOf(item)),
    ...(concept === undefined ? concepts : []).map((each) => make("span", { className: "legend" }, swatch(each), liveTitle(each))),
  );
  return element;
}

function tiles(items, concept) {
  const grid = make("div", { className: "tile-grid" }, ...items.map((item) => tile(item, items, concept)));
  grid.style.setProperty("--columns", [5, 6].includes(items.length) ? items.length : 4);
  return grid;
}

function casesOf(ids) {
  return unique(ids).map((id) => caseById.get(id)).filter(Boolean);
}
