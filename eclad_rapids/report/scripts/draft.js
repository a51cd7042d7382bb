// The entries that the reader has made and the store does not hold yet, which the browser keeps.

const STORAGE_PREFIX = `eclad-entry ${data.review.run} `;
const storedIds = new Set(data.review.entries.map((each) => each.id));

// By its id, each `entry` with its place in the `order`, the `tab` of the reader who made it, if it
// was made here, and the last `file` that was saved with it. Once it `isOut` in any file, the entry
// never changes, and only another can take it back.
const drafts = new Map();
let isKeptByBrowser = true;

/** Use the browser's storage, which may be forbidden. */
function withStorage(use) {
  try {
    return use();
  } catch {
    isKeptByBrowser = false;
  }
}

function newId() {
  return [...crypto.getRandomValues(new Uint32Array(2))].map((n) => n.toString(16).padStart(8, "0")).join("");
}

// These last only as long as the tab, so that whoever comes next does not write in this name.
const thisTab = withStorage(() => (sessionStorage.ecladTab ??= newId())) ?? newId();
let reviewer = withStorage(() => sessionStorage.ecladReviewer) ?? "";

function draftsInOrder() {
  return [...drafts.values()].sort((a, b) => a.order - b.order);
}

function readDrafts() {
  readEntries([...data.review.entries, ...draftsInOrder().map((each) => each.entry)]);
}

function keepDraft(draft) {
  drafts.set(draft.entry.id, draft);
  withStorage(() => localStorage.setItem(STORAGE_PREFIX + draft.entry.id, JSON.stringify(draft)));
}

function forgetDraft({ entry }) {
  drafts.delete(entry.id);
  withStorage(() => localStorage.removeItem(STORAGE_PREFIX + entry.id));
}

function loadDrafts() {
  // A newer page in another tab forgets what its store holds, which this one does not have.
  for (const [id, draft] of drafts) if (!draft.isOut) drafts.delete(id);
  for (const [key, text] of withStorage(() => Object.entries(localStorage)) ?? []) {
    if (key.startsWith(STORAGE_PREFIX)) drafts.set(key.slice(STORAGE_PREFIX.length), JSON.parse(text));
  }
  draftsInOrder().filter((each) => storedIds.has(each.entry.id)).forEach(forgetDraft);
  readDrafts();
}

/** Add an entry, as the reader's own unless `fields` says otherwise. Return its id. */
function addEntry([about, subject], field, value, replaced, fields = {}, isOut = false) {
  const time = new Date().toISOString();
  const entry = { id: newId(), by: reviewer, time, about, subject, field, value, replaces: replaced.map((each) => each.id), ...fields };
  const order = Math.max(Date.now(), ...[...drafts.values()].map((each) => each.order + 1));
  keepDraft({ entry, order, isOut, tab: !isOut && [reviewer, ""].includes(entry.by) && thisTab });
  readDrafts();
  return entry.id;
}

/** List the drafts that would change the store: not those that another draft has withdrawn. */
function pendingDrafts() {
  const all = draftsInOrder();
  const cancelling = all.filter(({ entry }) => entry.field === "withdraws" && drafts.has(entry.value));
  const cancelled = new Set(cancelling.flatMap(({ entry }) => [entry.id, entry.value]));
  return all.filter(({ entry }) => !cancelled.has(entry.id));
}

/** Undo a draft. Say whether that takes another file, as one with the draft has gone out. */
function takeBack(draft) {
  const { entry, file, tab } = draft;
  const wasSent = Boolean(file && tab) && entry.field !== "withdraws";
  if (wasSent) addEntry(topicOf(entry), "withdraws", entry.id, [], { by: reviewer || entry.by });
  else forgetDraft(draft);
  readDrafts();
  return wasSent;
}

/** Forget what someone has said in a field and not saved yet. */
function forgetUnsaved(topic, field, by) {
  const isSame = ({ entry, isOut }) => !isOut && entry.by === by && entry.field === field && String(topicOf(entry)) === String(topic);
  draftsInOrder().filter(isSame).forEach(takeBack);
}

/** List what someone has said in a field. Of notes, that is the last on the topic itself. */
function saidBy(by, topic, field) {
  const own = standingOn(topic, field).filter((each) => each.by === by);
  return field === "note" ? own.filter((each) => each.subject === topic[1]).slice(-1) : own;
}

/** Name, judge or annotate a topic. Other people's judgements and notes stay, unless it is `forAll`. */
function say(topic, field, text, { by = reviewer, forAll = field === "name" } = {}) {
  const value = (field === "name" ? tidyName(text) : text.trim()) || null;
  forgetUnsaved(topic, field, by);
  const replaced = forAll ? standingOn(topic, field) : saidBy(by, topic, field);
  const parts = field === "judgement" ? partsOf(topic[1]) : [];
  const isSame = (each) => each.value === value && each.by === by && String(each.parts ?? []) === String(parts);
  if (value ? replaced.length === 1 && isSame(replaced[0]) : !replaced.length) return;
  addEntry(topic, field, value, replaced, { by, parts });
}

function merge(part, into, by = reviewer) {
  const [moved, whole] = [part, into].map(wholeOf);
  for (const each of moved === whole ? [] : [...partsOf(moved), moved]) {
    const topic = ["concept", each];
    addEntry(topic, "merged_into", whole, standingOn(topic, "merged_into").filter((old) => old.subject === each), { by });
  }
}

function separate(part, by = reviewer) {
  const merges = standingOn(["concept", wholeOf(part)], "merged_into");
  for (const each of merges.filter(({ subject, value }) => subject === part || (value === part && wholeOf(part) !== part))) {
    const draft = drafts.get(each.id);
    if (draft && !draft.isOut && !each.replaces.length) takeBack(draft);
    else addEntry(topicOf(each), "merged_into", null, [each], { by });
  }
}

/** List the changes that were made in this browser under other names than the reader's. */
function draftsOfOthers() {
  return pendingDrafts().filter(({ entry, tab }) => tab && entry.by !== reviewer && entry.field !== "withdraws");
}

/** List the reader's own changes, and those of files that were opened here. */
function ownDrafts() {
  return pendingDrafts().filter(({ entry, tab }) => !tab || entry.by === reviewer);
}

/** Note that some drafts are not the reader's, although they were made in this tab. */
function disown(disowned) {
  for (const draft of disowned) keepDraft({ ...draft, tab: newId() });
}

/** Make some drafts again in the reader's name. */
function claim(claimed) {
  const newIds = new Map();
  for (const draft of claimed) {
    const { id, field, value, parts, replaces } = draft.entry;
    takeBack(draft);
    const topic = topicOf(draft.entry);
    const own = field === "judgement" ? saidBy(reviewer, topic, field) : [];
    const replaced = [...own, ...replaces.map((old) => ({ id: newIds.get(old) ?? old }))];
    newIds.set(id, addEntry(topic, field, value, replaced, { parts }));
  }
}

/** Change the reader's name. It also goes to what was done in this tab before any was given. */
function setReviewer(name) {
  reviewer = tidyName(name);
  withStorage(() => (sessionStorage.ecladReviewer = reviewer));
  claim(draftsOfOthers().filter(({ entry, tab }) => !entry.by && tab === thisTab));
}
