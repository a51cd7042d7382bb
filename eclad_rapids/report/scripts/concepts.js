// The concepts by class, with a search for classes and concepts.

const CLASSES_AT_ONCE = 5;
const CONCEPTS_AT_ONCE = 6;
const OWN_TILES = 4; // for each part of a concept
const OTHER_TILES = 2;

/** List a concept's typical cases: some of one class, if one is given, and then some of others. */
function examplesOf(concept, group) {
  const parts = [concept, ...partsOf(concept)];
  const own = parts.flatMap((each) => conceptByNumber.get(each)?.examples ?? []);
  const groups = group ? [group] : data.classes.filter((each) => each.concepts.includes(concept));
  const ofClass = casesOf(groups.flatMap((each) => each.examples));
  const items = unique([...casesOf(own), ...ofClass.filter((item) => conceptsIn(item).includes(concept))]);
  const name = group?.name ?? items[0]?.groups[0];
  const inside = items.filter((item) => item.groups.includes(name)).slice(0, OWN_TILES * parts.length);
  return [...inside, ...items.filter((item) => !item.groups.includes(name)).slice(0, OTHER_TILES)];
}

function experimentRow(pictures) {
  const figures = pictures.map(({ src, caption, answer }) =>
    make("figure", {},
      make("button", { type: "button", className: "enlarge" }, make("img", { src, alt: caption })),
      make("figcaption", {}, caption, " ", make("strong", {}, answer)),
    ),
  );
  return make("div", { className: "experiment" }, ...figures);
}

function conceptCard(number, group) {
  const concept = conceptByNumber.get(number);
  const examples = examplesOf(number, group);
  const parts = partsOf(number);
  const isMergePending = pendingDrafts().some(
    ({ entry }) => entry.field === "merged_into" && [entry.subject, entry.value].includes(number),
  );
  return make("section", { className: "card concept", "data-concept": number, tabIndex: -1 },
    make("h4", {}, swatch(number), liveTitle(number), `: ${concept.headline}`),
    concept.details && make("p", {}, concept.details),
    concept.areas && note(`On average it takes up this much of an image's area: ${concept.areas}.`),
    isMergePending && note("The figures and outlines will follow your change to the merge once it is in the results."),
    examples.length ? tiles(examples, number) : note("This page has no typical example of it."),
    make("p", { className: "actions" },
      button("See its cases", () => showCasesWith({ concept: String(number) })),
      ...parts.map(separateButton),
    ),
    concept.pair?.length && make("details", {},
      make("summary", {}, "A pair from the experiments, with the model's answers"),
      experimentRow(concept.pair),
    ),
    reviewControls(["concept", number], nameControl(number), mergeControl(number, group?.concepts ?? [])),
    decisionPlace(["concept", number]),
  );
}

function conceptCards(numbers, group) {
  const wholes = unique(numbers.map(wholeOf)).filter((each) => conceptByNumber.has(each));
  return showPaged(make("div"), wholes, CONCEPTS_AT_ONCE, (each) => conceptCard(each, group));
}

function classSection(group) {
  const isPictured = group.concepts.some((concept) =>
    examplesOf(wholeOf(concept), group).some((item) => item.groups.includes(group.name)),
  );
  const remark = group.hasNoEvidence
    ? "No region sets these images apart. The model probably goes by what they lack, or by the whole image."
    : `No concept speaks for this ${data.words.noun}.`;
  const examples = casesOf(group.examples);
  return make("section", { className: "class" },
    make("h3", {}, `${data.words.noun[0].toUpperCase()}${data.words.noun.slice(1)} “${group.name}” `,
      make("span", { className: "note" }, [group.synonyms, group.facts].filter(Boolean).join("; ")), " ",
      make("a", { href: "#cases", "data-cases-of": group.name }, "See its cases"),
    ),
    !isPictured && make("div", { className: "card" },
      !group.concepts.length && make("p", {}, remark),
      examples.length ? tiles(examples) : note(`This page has no picture of this ${data.words.noun}.`),
    ),
    conceptCards(group.concepts, group),
  );
}

function looseSection(title, numbers) {
  if (!numbers.length) return "";
  return make("section", { className: "class" }, make("h3", {}, title), conceptCards(numbers));
}

function showConcepts() {
  const query = searchable(byId("class-search").value);
  const isExact = (group) => searchable(group.name) === query;
  const isFound = (group) => searchable(`${group.name}\n${group.synonyms}`).includes(query);
  const groups = data.classes
    .filter((group) => data.words.hasAnswers && isFound(group))
    .sort((a, b) => isExact(b) - isExact(a));
  showPaged(byId("class-list"), groups, CLASSES_AT_ONCE, classSection);

  const numbers = [...conceptByNumber.keys()];
  if (query) {
    const found = numbers.filter(
      (n) => [`${n}`, `concept ${n}`].includes(query) || searchable(nameOf(n)).includes(query),
    );
    byId("other-concepts").replaceChildren(looseSection("Concepts that match", found));
    byId("class-count").textContent =
      `Only what matches “${query}” is shown: ${counted(groups.length, data.words.noun, data.words.nouns)} and ${counted(unique(found.map(wholeOf)).length, "concept")}.`;
  } else {
    const placed = new Set(data.classes.flatMap((group) => group.concepts).map(wholeOf));
    const others = numbers.filter((each) => !placed.has(wholeOf(each)));
    byId("other-concepts").replaceChildren(looseSection(data.words.hasAnswers ? `Concepts that speak for no ${data.words.noun}` : "Concepts, the largest first", others));
    byId("class-count").textContent = "";
  }
}

/** Bring a concept's card into view, by a search if it is not among those shown. */
function goToConcept(concept) {
  const card = () => document.querySelector(`.concept[data-concept="${wholeOf(concept)}"]`);
  if (!card()) {
    byId("class-search").value = `concept ${wholeOf(concept)}`;
    showConcepts();
  }
  card()?.focus();
}

function setUpConcepts() {
  byId("class-search").oninput = showConcepts;
  for (const link of document.querySelectorAll("[data-go-to]")) {
    link.onclick = (event) => {
      event.preventDefault();
      goToConcept(Number(link.dataset.goTo));
    };
  }
}
