// The viewer: one case or one experiment's picture, large, with zoom.

const viewer = byId("viewer");
const panes = [byId("original-pane"), byId("pane")];
const MAX_ZOOM = 16;
const SCROLL_STEP = 60;
const view = { items: [], index: 0, concept: undefined, outlined: [], zoom: 1 };

function openViewer(items, index, concept) {
  Object.assign(view, { items, concept });
  viewer.showModal();
  history.pushState({ isViewer: true }, ""); // So Back closes the viewer, and does not leave the page.
  showInViewer(index);
  byId("pane").focus();
}

/** Open a row of figures from the experiments, which are pictures and not cases. */
function openFigures(row, chosen) {
  const images = [...row.querySelectorAll("img")];
  const items = images.map((image) => ({
    isFigure: true,
    name: image.closest("figure").innerText.replaceAll("\n", " "),
    src: image.src,
    size: [image.naturalWidth, image.naturalHeight],
  }));
  openViewer(items, images.indexOf(chosen.querySelector("img")));
}

function showInViewer(index) {
  view.index = (index + view.items.length) % view.items.length;
  const item = view.items[view.index];
  viewer.classList.toggle("of-figure", Boolean(item.isFigure));
  byId("viewer-name").textContent = item.name;
  byId("viewer-position").textContent = `${view.index + 1} of ${view.items.length}`;
  if (!item.isFigure) {
    view.outlined = view.concept === undefined ? mainConceptsIn(item) : [wholeOf(view.concept)];
    describeCase(item);
  }
  drawPanes();
  setZoom(1);
}

function describeCase(item) {
  const facts = {
    "Label": item.label,
    "Prediction": item.predicted,
    [data.words.confidence]: data.words.confidence && item.predicted && (item.confidence ?? "not recorded"),
    "Outcome": data.words.outcomes[item.outcome] ?? null,
    "Errors": item.errors,
    "Pushed most by": item.behind === null ? null : titleOf(wholeOf(item.behind)),
    "Split": item.split,
    "Size": item.ownSize.join(" × ") + (item.size[0] < item.ownSize[0] && !item.place ? `, here ${item.size.join(" × ")}` : ""),
  };
  const rows = Object.entries(facts).filter(([, value]) => value !== null);
  byId("viewer-facts").replaceChildren(
    ...rows.flatMap(([title, value]) => [make("dt", {}, title), make("dd", {}, value)]),
  );
  const place = item.place && make("img", { src: item.place, alt: "The tile's place in the whole image" });
  byId("viewer-place").replaceChildren(...(place ? [place] : []));
  byId("viewer-concepts").replaceChildren(...conceptsIn(item).map((each) => outlineSwitch(item, each)));
  byId("viewer-remark").textContent = [
    data.nConcepts && !item.concepts.length && "No concept was found in this image.",
    item.found && "The black and white line shows what the model finds.",
    item.misses && "A yellow dashed box is one that the model misses.",
    item.alarms && "A red box is a false alarm.",
    item.evidence && item.evidenceFor && `The evidence map is for “${item.evidenceFor}”, and goes from cyan to magenta where it is strongest.`,
    isCropped(item) && "The model saw only the part inside the dashed line.",
    item.place && "This is one tile. The small picture shows its place in the whole image.",
    item.isPreview && "This is the model's input, not the original.",
  ].filter(Boolean).join(" ");
  byId("viewer-note").replaceChildren(noteControl(["image", item.name], "Your note on this image"));
  byId("viewer-decision").replaceChildren(decisionPlace(["image", item.name]));
}

function outlineSwitch(item, concept) {
  const hasOutline = item.outlines.some((outline) => wholeOf(outline.concept) === concept);
  const box = make("input", { type: "checkbox", disabled: !hasOutline });
  box.checked = hasOutline && view.outlined.includes(concept);
  box.onchange = () => {
    view.outlined = box.checked ? [...view.outlined, concept] : view.outlined.filter((n) => n !== concept);
    byId("show-outlines").checked = true;
    drawPanes();
  };
  const remark = !hasOutline && " (not outlined, to keep the page small)";
  return make("label", {}, box, swatch(concept), titleOf(concept), remark);
}

function drawPanes() {
  const item = view.items[view.index];
  const { scrollLeft, scrollTop } = panes[1];
  const concepts = byId("show-outlines").checked ? view.outlined : [];
  const withEvidence = Boolean(byId("show-evidence")?.checked);
  panes[0].hidden = item.isFigure || !byId("show-original").checked;
  panes[0].replaceChildren(picture(item));
  panes[1].replaceChildren(picture(item, !item.isFigure && overlay(item, concepts, withEvidence)));
  viewer.classList.toggle("plain", !byId("show-outlines").checked);
  for (const pane of panes) pane.scrollTo(scrollLeft, scrollTop);
}

/** Zoom so that one point of the pane stays where it is. By default that is the middle. */
function setZoom(zoom, pane = panes[1], point = undefined) {
  const box = pane.getBoundingClientRect();
  const { x, y } = point ?? { x: box.x + box.width / 2, y: box.y + box.height / 2 };
  const before = pane.firstChild.getBoundingClientRect();
  view.zoom = Math.min(MAX_ZOOM, Math.max(1, zoom));
  viewer.style.setProperty("--zoom", view.zoom);
  const after = pane.firstChild.getBoundingClientRect();
  pane.scrollBy(
    after.x + ((x - before.x) / before.width) * after.width - x,
    after.y + ((y - before.y) / before.height) * after.height - y,
  );
  byId("zoom-level").textContent = `${Number(view.zoom.toFixed(1))}×`;
}

function onViewerKey(event) {
  if (event.target.matches("textarea") || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  const [x, y] = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] }[key] ?? [0, 0];
  if (y || (x && event.shiftKey)) {
    event.preventDefault();
    return byId("pane").scrollBy(SCROLL_STEP * x, SCROLL_STEP * y);
  }
  const controls = {
    "arrowleft": "previous", "arrowright": "next", "p": "previous", "n": "next",
    "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", "0": "zoom-fit",
    "o": "show-outlines", "e": "show-evidence", "b": "show-original",
  };
  const control = byId(controls[key]);
  if (!control) return;
  event.preventDefault();
  control.click();
  if (!viewer.contains(document.activeElement)) byId("pane").focus();
}

function setUpViewer() {
  byId("close-viewer").onclick = () => viewer.close();
  byId("previous").onclick = () => showInViewer(view.index - 1);
  byId("next").onclick = () => showInViewer(view.index + 1);
  byId("zoom-in").onclick = () => setZoom(view.zoom * 1.5);
  byId("zoom-out").onclick = () => setZoom(view.zoom / 1.5);
  byId("zoom-fit").onclick = () => setZoom(1);
  byId("viewer-layers").onchange = drawPanes;
  viewer.onkeydown = onViewerKey;
  viewer.onclose = () => !viewer.open && history.state?.isViewer && history.back();
  addEventListener("popstate", () => viewer.close());
  for (const pane of panes) {
    const other = panes.find((each) => each !== pane);
    pane.onscroll = () => other.scrollTo(pane.scrollLeft, pane.scrollTop);
    pane.ondblclick = (event) => setZoom(view.zoom === 1 ? 3 : 1, pane, event);
    pane.onwheel = (event) => {
      event.preventDefault();
      setZoom(view.zoom * 1.002 ** -event.deltaY, pane, event);
    };
    pane.onpointermove = (event) => {
      const isDragging = event.buttons === 1 && event.pointerType === "mouse";
      if (isDragging) pane.scrollBy(-event.movementX, -event.movementY);
    };
  }
  document.addEventListener("click", ({ target }) => {
    const chosen = target.closest(".enlarge");
    if (chosen) openFigures(chosen.closest(".experiment, .story, .maps"), chosen);
  });
}
