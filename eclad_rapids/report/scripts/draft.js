// The review: what the store holds, and the reader's changes on top, which the browser keeps.
// A field is named by [group, subject, field], such as ["concepts", "3", "name"].

const GROUPS = ["concepts", "findings", "images"];
const RUN_NOTE = ["run", "", "note"];
const REVIEWER = ["run", "", "reviewer"];
const STORAGE_PREFIX = `eclad-review ${data.review.run} `;

const changes = new Map(); // from a field, as JSON, to its value
let isKeptByBrowser = true;

function conceptField(concept, name) {
  return ["concepts", String(concept), name];
}

function storedValue([group, subject, name]) {
  if (group === "run") return data.review[name] ?? "";
  return Object.hasOwn(data.review[group], subject) ? (data.review[group][subject][name] ?? "") : "";
}

function valueOf(field) {
  return changes.get(JSON.stringify(field)) ?? storedValue(field);
}

function setValue(field, value) {
  const key = JSON.stringify(field);
  // The store trims texts, and puts a name on one line.
  const tidy = String(field[2] === "name" ? value.normalize().replace(/\s+/g, " ") : value).trim();
  if (tidy === String(storedValue(field))) changes.delete(key);
  else changes.set(key, value);
  try {
    if (changes.has(key)) localStorage.setItem(STORAGE_PREFIX + key, JSON.stringify(value));
    else localStorage.removeItem(STORAGE_PREFIX + key);
  } catch {
    isKeptByBrowser = false;
  }
}

/** Read the changes that the browser has kept, and drop those that have reached the store. */
function loadChanges() {
  changes.clear();
  try {
    for (const [key, text] of Object.entries(localStorage)) {
      if (!key.startsWith(STORAGE_PREFIX)) continue;
      setValue(JSON.parse(key.slice(STORAGE_PREFIX.length)), JSON.parse(text));
    }
  } catch {
    isKeptByBrowser = false;
  }
}

/** List the fields that differ from the store's. Who the reviewer is does not count. */
function changedFields() {
  const fields = [...changes.keys()].map((key) => JSON.parse(key));
  return fields.filter(([, , name]) => name !== "by" && name !== "reviewer");
}

function discardChanges() {
  for (const field of changedFields()) setValue(field, storedValue(field));
}

/** Record a judgement. With no `by`, it is the present reviewer's. */
function judge(group, subject, judgement, by = "") {
  setValue([group, subject, "judgement"], judgement);
  setValue([group, subject, "by"], by);
}

function judgeOf(group, subject) {
  const by = [group, subject, "by"];
  if (!changes.has(JSON.stringify([group, subject, "judgement"]))) return storedValue(by);
  return valueOf(by) || valueOf(REVIEWER).trim();
}

function subjectsIn(group) {
  const changed = changedFields().filter((field) => field[0] === group);
  return unique([...Object.keys(data.review[group]), ...changed.map((field) => field[1])]);
}

/** Return the concept that a concept is merged into, or else that concept itself. */
function wholeOf(concept) {
  const whole = valueOf(conceptField(concept, "merged_into"));
  return whole === "" ? concept : whole;
}

function partsOf(concept) {
  return subjectsIn("concepts").map(Number).filter((n) => n !== concept && wholeOf(n) === concept);
}

function nameOf(concept) {
  return valueOf(conceptField(wholeOf(concept), "name")).trim();
}

function titleOf(concept) {
  const remarks = [
    wholeOf(concept) !== concept && `part of concept ${wholeOf(concept)}`,
    nameOf(concept) && `“${nameOf(concept)}”`,
  ].filter(Boolean);
  return `Concept ${concept}` + (remarks.length ? ` (${remarks.join(", ")})` : "");
}

/** Merge one concept into another, which takes over any name and judgement that it lacks. */
function merge(part, whole) {
  const [own, other] = [part, whole].map((n) => valueOf(conceptField(n, "judgement")));
  if (own && other && own !== other) {
    return `${titleOf(part)} is ${own} and the other is ${other}. Give both the same judgement first.`;
  }
  if (own && !other) judge("concepts", String(whole), own, judgeOf("concepts", String(part)));
  if (!nameOf(whole)) setValue(conceptField(whole, "name"), nameOf(part));
  judge("concepts", String(part), "");
  for (const each of [...partsOf(part), part]) setValue(conceptField(each, "merged_into"), whole);
  return "";
}

/** Return the whole review, as `eclad review --from` reads it. */
function reviewDocument() {
  const { format, version, run, ...shown } = data.review;
  const review = { format, version, run, reviewer: valueOf(REVIEWER).trim(), note: valueOf(RUN_NOTE) };
  for (const group of GROUPS) {
    const entries = new Map(Object.entries(structuredClone(data.review[group])));
    for (const field of changedFields().filter((each) => each[0] === group)) {
      const [, subject, name] = field;
      const entry = entries.get(subject) ?? {};
      entry[name] = name === "merged_into" && valueOf(field) === "" ? null : valueOf(field);
      if (name === "judgement") entry.by = entry.judgement && judgeOf(group, subject);
      entries.set(subject, entry);
    }
    review[group] = Object.fromEntries(entries);
  }
  return { ...review, shown };
}

/** Take a saved review as changes. */
function adoptDocument(review) {
  for (const group of GROUPS) {
    for (const [subject, entry] of Object.entries(review[group] ?? {})) {
      for (const name of ["name", "note"].filter((each) => each in entry)) {
        setValue([group, subject, name], String(entry[name] ?? ""));
      }
      if ("merged_into" in entry) {
        const whole = entry.merged_into === null ? "" : Number(entry.merged_into);
        setValue([group, subject, "merged_into"], whole);
      }
      if ("judgement" in entry) {
        judge(group, subject, String(entry.judgement ?? ""), String(entry.by || review.reviewer || ""));
      }
    }
  }
  if (review.note) setValue(RUN_NOTE, String(review.note));
}
