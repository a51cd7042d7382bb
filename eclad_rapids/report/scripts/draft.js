// The review: what the store holds, and the reader's edits on top, which the browser keeps.
// A field is named by [group, subject, name], such as ["concepts", "3", "note"].

const GROUPS = ["concepts", "findings", "images"];
const RUN_NOTE = ["run", "", "note"];
const REVIEWER = ["run", "", "reviewer"];
const STORAGE_PREFIX = `eclad-review ${data.review.run} `;

// From a field, as JSON, to its edit. That has the `value`, whom a judgement is `by`, the value
// that was last `saved` to a file, and the stored value that it `was` on which `page`.
const edits = new Map();
let isKeptByBrowser = true;

function conceptField(concept, name) {
  return ["concepts", String(concept), name];
}

function storedValue([group, subject, name]) {
  if (group === "run") return data.review[name] ?? "";
  return Object.hasOwn(data.review[group], subject) ? (data.review[group][subject][name] ?? "") : "";
}

function isStored(field, value) {
  // The store trims texts, and puts a name on one line.
  const tidy = String(field[2] === "name" ? value.normalize().replace(/\s+/g, " ") : value).trim();
  return tidy === String(storedValue(field));
}

/** Return a field's edit, unless the store has moved on since it was saved. */
function editOf(field) {
  const edit = edits.get(JSON.stringify(field));
  if (!edit || edit.page === data.reviewStep) return edit;
  const isOutdated = edit.saved === edit.value && edit.was !== storedValue(field);
  return isOutdated || isStored(field, edit.value) ? undefined : edit;
}

function valueOf(field) {
  return editOf(field)?.value ?? storedValue(field);
}

function keepEdit(field, edit) {
  const key = JSON.stringify(field);
  if (edit) edits.set(key, edit);
  else edits.delete(key);
  try {
    if (edit) localStorage.setItem(STORAGE_PREFIX + key, JSON.stringify(edit));
    else localStorage.removeItem(STORAGE_PREFIX + key);
  } catch {
    isKeptByBrowser = false;
  }
}

function setValue(field, value, details = {}) {
  const edit = { value, saved: editOf(field)?.saved, was: storedValue(field), page: data.reviewStep, ...details };
  // What has gone out in a file can only be taken back by another file that says so.
  keepEdit(field, isStored(field, value) && edit.saved === undefined ? undefined : edit);
}

function loadEdits() {
  edits.clear();
  try {
    for (const [key, text] of Object.entries(localStorage)) {
      if (key.startsWith(STORAGE_PREFIX)) edits.set(key.slice(STORAGE_PREFIX.length), JSON.parse(text));
    }
  } catch {
    isKeptByBrowser = false;
  }
}

/** List the fields that a saved file has to hold. */
function editedFields() {
  const fields = [...edits.keys()].map((key) => JSON.parse(key));
  return fields.filter((field) => field[2] !== "reviewer" && editOf(field));
}

function changedFields() {
  return editedFields().filter((field) => !isStored(field, valueOf(field)));
}

function subjectsIn(group) {
  const changed = changedFields().filter((field) => field[0] === group);
  return unique([...Object.keys(data.review[group]), ...changed.map((field) => field[1])]);
}

// Merged concepts follow the rules of runs/review.py. Each keeps its own name and judgement, so
// that it has them again when it is separated.

/** Return the concept that a concept is merged into, or else that concept itself. */
function wholeOf(concept) {
  const whole = valueOf(conceptField(concept, "merged_into"));
  return whole === "" ? concept : whole;
}

function partsOf(concept) {
  const numbers = subjectsIn("concepts").map(Number).sort((a, b) => a - b);
  return numbers.filter((n) => n !== concept && wholeOf(n) === concept);
}

function merge(part, into) {
  const whole = wholeOf(into);
  if (whole === wholeOf(part)) return;
  for (const each of [...partsOf(part), part]) setValue(conceptField(each, "merged_into"), whole);
}

/** List the fields that a control stands for: a merged concept's name and judgement have several. */
function fieldsBehind(field) {
  const [group, subject, name] = field;
  if (group !== "concepts" || name === "note") return [field];
  return [field, ...partsOf(Number(subject)).map((part) => conceptField(part, name))];
}

/** Return the field whose value a control shows, or undefined if it shows none. */
function decidingField(field) {
  const fields = fieldsBehind(field);
  if (field[2] !== "judgement") return fields.find((each) => valueOf(each));
  const isExpected = fields.every((each) => valueOf(each) === "expected");
  return isExpected ? field : fields.find((each) => valueOf(each) === "unexpected");
}

function shownValue(field) {
  const deciding = decidingField(field);
  return deciding ? valueOf(deciding) : "";
}

function setShownValue(field, value) {
  const isForAll = field[2] === "judgement" || value === "";
  for (const each of isForAll ? fieldsBehind(field) : [field]) setValue(each, value);
}

function judgeOf([group, subject]) {
  const field = [group, subject, "judgement"];
  if (isStored(field, valueOf(field))) return storedValue([group, subject, "by"]);
  return editOf(field).by || valueOf(REVIEWER).trim();
}

function nameOf(concept) {
  return shownValue(conceptField(wholeOf(concept), "name")).trim();
}

function titleOf(concept) {
  const remarks = [
    wholeOf(concept) !== concept && `part of concept ${wholeOf(concept)}`,
    nameOf(concept) && `“${nameOf(concept)}”`,
  ].filter(Boolean);
  return `Concept ${concept}` + (remarks.length ? ` (${remarks.join(", ")})` : "");
}
