// The file that carries the reader's entries to `eclad review --from`, or to another browser.

const FIELDS = new Map([
  ["concept", ["name", "merged_into", "judgement", "note"]],
  ["finding", ["judgement", "note"]],
  ["image", ["note"]],
  ["run", ["note"]],
]);

function tell(message) {
  byId("review-message").textContent = message;
  byId("review").scrollIntoView();
}

function saveReview() {
  setReviewer(byId("reviewer").value);
  showReview();
  const all = draftsInOrder();
  if (!all.length) return tell("There is nothing to save, since the results already hold this review.");
  if (all.some(({ entry }) => !entry.by)) {
    tell(reviewer
      ? "Some changes have no name. Say whether they are yours, or discard them."
      : "Enter your name first, so that the report can say who decided.");
    return byId("reviewer").focus();
  }
  if (draftsOfOthers().some((each) => each.tab === thisTab)) {
    return tell("Some changes were made under another name. Say whose they are, and save again.");
  }
  if (all.some(({ entry }) => entry.field === "name" && /^\d+$/.test(entry.value))) {
    return tell("A concept's name is only a number, which could be taken for another concept. Add a word.");
  }
  // No two saves share a name, so the browser renames none, and the command names the right one.
  const day = new Date().toLocaleString("sv").replace(/\D+/g, "-").slice(0, 16);
  const file = `${data.fileStem}-${day}-${newId().slice(0, 4)}.json`;
  const saved = { ...data.review, reviewer, entries: all.map(({ entry }) => entry) };
  const content = new Blob([JSON.stringify(saved, null, 2) + "\n"], { type: "application/json" });
  make("a", { href: URL.createObjectURL(content), download: file }).click();
  for (const draft of all) keepDraft({ ...draft, file, isOut: true });
  showReview();
  tell(`Your browser is saving ${file}. Run the command below on it, or send it to someone who can.`);
}

/** Throw an error that says what is wrong with an entry, if anything is. */
function checkEntry({ id, about, subject, field, value, by, replaces = [], parts = [] }) {
  const isConcept = (number) => Number.isInteger(number) && number >= 0 && number < data.nConcepts;
  const concepts = [...(about === "concept" ? [subject] : []), ...(field === "merged_into" && value !== null ? [value] : []), ...parts];
  for (const each of concepts) if (!isConcept(each)) throw new Error(`this run has no concept ${each}`);
  if (about === "finding" && !String(subject).split(/:(.*)/s, 2).every((each) => data.findingWords.includes(each))) {
    throw new Error(`this run has no finding “${subject}”`);
  }
  if (!FIELDS.has(about) || ![...FIELDS.get(about), "withdraws"].includes(field)) {
    throw new Error(`there is no field “${field}” for “${about}”`);
  }
  if (field === "judgement" && !["expected", "unexpected", null].includes(value)) {
    throw new Error(`a judgement must be expected or unexpected, not “${value}”`);
  }
  const texts = [id, by, ...replaces, ...(field === "merged_into" || value === null ? [] : [value])];
  if (!Array.isArray(replaces) || texts.some((each) => typeof each !== "string")) throw new Error("an entry is damaged");
}

/** List the values of a file of version 1 as entries. */
function entriesOfValues(saved) {
  const groups = { concepts: "concept", findings: "finding", images: "image" };
  const numbered = (text) => (/^\d+$/.test(text) ? Number(text) : text);
  const by = saved.reviewer ?? "";
  const keys = ["format", "version", "run", "reviewer", "time", "note", ...Object.keys(groups)];
  for (const key of Object.keys(saved)) if (!keys.includes(key)) throw new Error(`there is no key “${key}”`);
  const entries = "note" in saved ? [{ about: "run", subject: null, field: "note", value: saved.note || null, by }] : [];
  for (const [group, about] of Object.entries(groups)) {
    for (const [key, { by: judge, ...fields }] of Object.entries(saved[group] ?? {})) {
      for (const [field, given] of Object.entries(fields)) {
        const value = field === "merged_into" ? numbered(given === "" ? null : given) : given || null;
        entries.push({ about, subject: about === "concept" ? numbered(key) : key, field, value, by: judge || by });
      }
    }
  }
  return entries.map((each) => ({ id: "", ...each }));
}

/** Make a file's values anew, as their authors would in this page. */
function addValues(entries) {
  const merges = entries.filter((each) => each.field === "merged_into");
  for (const { subject, by } of merges) separate(subject, by);
  for (const each of entries.filter((one) => !merges.includes(one))) {
    say(topicOf(each), each.field, each.value ?? "", { by: each.by });
  }
  for (const { subject, value, by } of merges) if (value !== null) merge(subject, value, by);
}

async function openReview(file) {
  const saved = await file.text().then(JSON.parse).catch(() => null);
  if (saved?.format !== data.review.format || ![1, data.review.version].includes(saved.version)) {
    return tell(`${file.name} is not a review that this page can read. Choose a file that it has saved.`);
  }
  if (saved.run !== data.review.run) return tell(`${file.name} is a review of another run. Open it in that run's report.`);
  let entries;
  try {
    entries = saved.version === 1 ? entriesOfValues(saved) : saved.entries;
    entries.forEach(checkEntry);
    // Entries come from a page, but a name that was typed may be of no image.
    const isUnknown = ({ about, subject }) => about === "image" && !data.cases.some((each) => each.name === subject);
    const unknown = saved.version === 1 && entries.find(isUnknown);
    if (unknown) throw new Error(`this page has no image “${unknown.subject}”`);
  } catch (error) {
    const reason = error instanceof TypeError ? "it is damaged" : error.message;
    return tell(`${file.name} was not opened, because ${reason}. Correct the file, or apply it with eclad review.`);
  }
  if (saved.version === 1) addValues(entries);
  for (const entry of saved.version === 1 ? [] : entries) {
    const withdrawal = draftsInOrder().find((each) => each.entry.value === entry.id && !each.isOut);
    if (withdrawal) takeBack(withdrawal);
    const isKnown = storedIds.has(entry.id) || drafts.has(entry.id);
    if (!isKnown) addEntry(topicOf(entry), entry.field, entry.value, [], entry, true);
  }
  showMerges();
  tell(`Opened ${file.name}.`);
}

/** Take over the edits that a page of an earlier release has left unsaved in this browser. */
function takeOverOlderEdits() {
  const prefix = `eclad-review ${data.review.run} `;
  const saved = {};
  for (const [key, text] of withStorage(() => Object.entries(localStorage)) ?? []) {
    if (!key.startsWith(prefix)) continue;
    const [[group, subject, field], edit] = [key.slice(prefix.length), text].map((each) => JSON.parse(each));
    if (edit.saved !== edit.value) (group === "run" ? saved : ((saved[group] ??= {})[subject] ??= {}))[field] = edit.value;
    localStorage.removeItem(key);
  }
  addValues(entriesOfValues(saved));
}
