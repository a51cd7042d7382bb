// The review's own section: the list of decisions and its buttons, and keeping the page up to date.

function decisionRows() {
  const titles = {
    concept: (number) => titleOf(number) + (partsOf(number).length ? `, merged with ${listed(partsOf(number).map(String))}` : ""),
    finding: (id) => `The finding “${id}”`,
    image: (name) => name,
    run: () => "The whole run",
  };
  const rank = ([about]) => Object.keys(titles).indexOf(about);
  return reviewedTopics()
    .sort((a, b) => rank(a) - rank(b) || (a[0] === "concept" ? a[1] - b[1] : 0))
    .map((topic) => make("li", {}, make("strong", {}, titles[topic[0]](topic[1])), ...decisionsOn(topic)));
}

/** Ask whose the changes are that this browser holds under other names than the reader's. */
function otherAuthors() {
  const others = reviewer ? draftsOfOthers() : [];
  const described = ({ entry, file }) => `${file ? "saved" : "not saved yet"} ${entry.by ? `as “${entry.by}”` : "with no name"}`;
  return unique(others.map(described)).map((description) => {
    const theirs = () => draftsOfOthers().filter((each) => described(each) === description);
    const choice = (text, act) => button(text, () => {
      act(theirs());
      showMerges();
    });
    const isAsked = theirs().some((each) => each.tab === thisTab);
    return make("p", { className: "warning" },
      `This browser holds ${counted(theirs().length, "change")}, ${description}. `,
      choice(`That was me, ${reviewer}`, claim), " ",
      isAsked ? choice("That was someone else", disown) : choice("Discard them", discard),
    );
  });
}

/** Replace what an element holds only if that differs, so that a button under the pointer stays. */
function update(element, children) {
  if (children.map((each) => each.outerHTML).join("") !== element.innerHTML) element.replaceChildren(...children);
}

/** Bring everything that shows the review up to date, except what a merge rearranges. */
function showReview() {
  const forEach = (selector, show) => document.querySelectorAll(selector).forEach(show);
  forEach("[data-field]", showValue);
  forEach("[data-title]", (each) => (each.textContent = titleOf(Number(each.dataset.title))));
  forEach("[data-decision]", (each) => update(each, decisionsOn(JSON.parse(each.dataset.decision))));
  forEach(".save-review", (each) => (each.textContent = reviewer ? `Save review as ${reviewer}` : "Save review"));
  update(byId("decisions"), decisionRows());
  update(byId("other-authors"), otherAuthors());

  const count = unique(pendingDrafts().map(({ entry }) => JSON.stringify([...topicOf(entry), entry.field, entry.by]))).length;
  const pending = `${counted(count, "change")} to the review ${count === 1 ? "is" : "are"} not in the results yet`;
  byId("pending").textContent = count ? `${pending}, so the answer above does not follow ${count === 1 ? "it" : "them"}.` : "";
  const disputes = reviewedTopics().filter(isDisputed).length;
  const link = make("a", { href: "#review" }, `Reviewers disagree on ${counted(disputes, "point")}, so the stricter judgement holds there.`);
  update(byId("disputes"), disputes ? [link] : []);
  byId("review-link").textContent = count ? `Review (${count})` : "Review";
  byId("discard").disabled = !ownDrafts().length;
  byId("no-storage").hidden = isKeptByBrowser;
  const isAllSaved = draftsInOrder().every((each) => each.file || !each.tab);
  const file = isAllSaved && draftsInOrder().findLast((each) => each.file)?.file;
  byId("how-to-apply").hidden = !file;
  byId("command").textContent = file ? `${data.command} ${file}` : "";
}

/** Rebuild all that depends on the merges. Then go to a concept, if one is given. */
function showMerges(concept) {
  showConcepts();
  showConceptChoices();
  showCases();
  showReview();
  if (concept !== undefined) goToConcept(concept);
}

function discard(discarded) {
  const authors = listed(discarded.map(({ entry }) => entry.by || "someone with no name"));
  if (!confirm(`Discard the changes by ${authors} that are not in the results yet?`)) return;
  const wereSaved = discarded.map(takeBack).includes(true);
  showMerges();
  tell(wereSaved
    ? "Some of those changes are in a saved file. If anyone applies that, save again, and have the new file applied too."
    : "The changes are discarded.");
}

function setUpReview() {
  const name = byId("reviewer");
  name.value = reviewer;
  // Not at each key, or the first letter would become the author.
  name.onchange = () => {
    setReviewer(name.value);
    showReview();
  };
  bind(byId("run-note"), RUN, "note");
  for (const each of document.querySelectorAll(".save-review")) each.onclick = saveReview;
  byId("open-review").onclick = () => byId("review-file").click();
  byId("review-file").onchange = async ({ target }) => {
    if (target.files.length) await openReview(target.files[0]);
    target.value = "";
  };
  byId("discard").onclick = () => discard(ownDrafts());
  // A run with many classes has thousands of findings, so their controls are made when needed.
  for (const place of document.querySelectorAll("[data-judge]")) {
    place.ontoggle = () => {
      if (!place.querySelector(".controls")) place.append(reviewControls(JSON.parse(place.dataset.judge)));
    };
  }
  // The same report may be open in another tab.
  addEventListener("storage", ({ key }) => {
    if (!key?.startsWith(STORAGE_PREFIX)) return;
    loadDrafts();
    showMerges();
  });
  addEventListener("beforeunload", (event) => {
    if (!isKeptByBrowser && draftsInOrder().some((each) => !each.isOut)) event.preventDefault();
  });
}
