// The cases, with their filters. They come in the page's data with the hardest first.

const CASES_AT_ONCE = 24;
const filters = byId("filters").elements;

/** Fill a filter's list, after its first entry, which stands for all. Keep the choice if it is there. */
function setChoices(select, options) {
  const chosen = select.value;
  select.replaceChildren(select.options[0], ...options);
  select.value = options.some((option) => option.value === chosen) ? chosen : "";
}

function showConceptChoices() {
  const wholes = unique([...conceptByNumber.keys()].map(wholeOf));
  setChoices(filters.concept, wholes.map((n) => make("option", { value: n, "data-title": n }, titleOf(n))));
}

function showCases() {
  const concept = filters.concept.value === "" ? undefined : Number(filters.concept.value);
  const items = data.cases.filter(
    (item) =>
      ["", ...item.groups].includes(filters.label.value) &&
      ["", item.split].includes(filters.split.value) &&
      ["", item.outcome].includes(filters.outcome.value) &&
      (concept === undefined || conceptsIn(item).includes(concept)),
  );
  showPaged(byId("case-list"), items, CASES_AT_ONCE, (item) => tile(item, items, concept));
  byId("case-count").textContent = `${counted(items.length, "case")} of ${data.cases.length.toLocaleString("en")}`;
}

/** Go to the cases, with only the given filters set. */
function showCasesWith(values) {
  for (const filter of filters) filter.value = values[filter.name] ?? "";
  showCases();
  byId("cases").scrollIntoView();
  filters.concept.focus({ preventScroll: true });
}

function setUpCases() {
  const options = (texts) => texts.sort().map((text) => make("option", { value: text }, text));
  setChoices(filters.label, options(data.classes.map((group) => group.name)));
  const splits = unique(data.cases.map((item) => item.split)).filter((split) => split !== null);
  setChoices(filters.split, options(splits));
  filters.split.closest("label").hidden = !splits.length;
  setChoices(filters.outcome, data.words.filters.map(([value, text]) => make("option", { value }, text)));
  filters.outcome.closest("label").hidden = !data.words.filters.length;
  byId("filters").onchange = showCases;
  document.addEventListener("click", (event) => {
    const link = event.target.closest("[data-cases-of]");
    if (!link) return;
    event.preventDefault();
    showCasesWith({ label: link.dataset.casesOf });
  });
}
