// The review's own section: the list of decisions and its buttons, and keeping the page up to date.

function decisionRows() {
  const numbers = subjectsIn("concepts").map(Number);
  const concepts = unique([...numbers, ...numbers.map(wholeOf)]).sort((a, b) => a - b);
  const isNamedOrMerged = (n) => nameOf(n) || wholeOf(n) !== n;
  const rows = [
    ...concepts.map((n) => [titleOf(n), decisionOn("concepts", String(n)), isNamedOrMerged(n)]),
    ...subjectsIn("findings").map((kind) => [`The finding “${kind}”`, decisionOn("findings", kind)]),
    ...subjectsIn("images").map((name) => [name, decisionOn("images", name)]),
    ["The whole run", valueOf(RUN_NOTE)],
  ];
  return rows
    .filter(([, text, isShownAnyway]) => text || isShownAnyway)
    .map(([title, text]) => make("li", {}, make("strong", {}, title), text && `: ${text}`));
}

/** Bring everything that shows the review up to date, except what a merge rearranges. */
function showReview() {
  const forEach = (selector, update) => document.querySelectorAll(selector).forEach(update);
  forEach("[data-field]", showValue);
  forEach("[data-title]", (each) => (each.textContent = titleOf(Number(each.dataset.title))));
  forEach("[data-short-title]", (each) => (each.textContent = shortTitleOf(Number(each.dataset.shortTitle))));
  forEach("[data-decision]", (each) => (each.textContent = decisionOn(...JSON.parse(each.dataset.decision))));
  byId("decisions").replaceChildren(...decisionRows());

  const count = changedFields().length;
  const pending = `${counted(count, "change")} ${count === 1 ? "is" : "are"} not in the store yet`;
  byId("pending").textContent = count ? `${pending}, so the verdict does not follow ${count === 1 ? "it" : "them"}.` : "";
  byId("review-link").textContent = count ? `Review (${count})` : "Review";
  byId("discard").disabled = !count;
  byId("no-storage").hidden = isKeptByBrowser;
}

/** Rebuild all that depends on the merges. Then go to a concept, if one is given. */
function showMerges(concept) {
  showVerdictParts();
  showConcepts();
  showConceptChoices();
  showCases();
  showReview();
  if (concept !== undefined) goToConcept(concept);
}

function setUpReview() {
  bind(byId("reviewer"), REVIEWER);
  bind(byId("run-note"), RUN_NOTE);
  byId("command").textContent = data.command;
  for (const each of document.querySelectorAll(".save-review")) each.onclick = saveReview;
  byId("open-review").onclick = () => byId("review-file").click();
  byId("review-file").onchange = async ({ target }) => {
    if (target.files.length) await openReview(target.files[0]);
    target.value = "";
  };
  byId("discard").onclick = () => {
    if (!confirm("Discard the changes that are not in the store? A saved file keeps them.")) return;
    for (const field of editedFields()) keepEdit(field, undefined);
    showMerges();
  };
  // The same report may be open in another tab.
  addEventListener("storage", ({ key }) => {
    if (!key?.startsWith(STORAGE_PREFIX)) return;
    loadEdits();
    showMerges();
  });
  addEventListener("beforeunload", (event) => {
    if (!isKeptByBrowser && changedFields().length) event.preventDefault();
  });
}
