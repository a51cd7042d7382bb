// The file that carries the reader's edits to `eclad review --from`, or to another browser.

function reviewDocument() {
  const { format, version, run } = data.review;
  const review = { format, version, run, reviewer: valueOf(REVIEWER).trim() };
  for (const field of editedFields()) {
    const [group, subject, name] = field;
    const entry = group === "run" ? review : ((review[group] ??= Object.create(null))[subject] ??= {});
    entry[name] = valueOf(field) === "" ? null : valueOf(field);
    if (name === "judgement" && entry.judgement) entry.by = judgeOf(field);
  }
  return review;
}

/** List what a saved review sets, as [field, value, by]. */
function valuesIn(review) {
  const found = "note" in review ? [[RUN_NOTE, String(review.note ?? "")]] : [];
  for (const group of GROUPS) {
    for (const [subject, entry] of Object.entries(review[group] ?? {})) {
      for (const name of ["name", "merged_into", "judgement", "note"].filter((each) => each in entry)) {
        const value = entry[name] === null ? "" : (name === "merged_into" ? Number : String)(entry[name]);
        found.push([[group, subject, name], value, String(entry.by || review.reviewer || "")]);
      }
    }
  }
  return found;
}

function tell(message) {
  byId("review-message").textContent = message;
  byId("review").scrollIntoView();
}

function saveReview() {
  const changed = (name) => changedFields().filter((field) => field[2] === name && valueOf(field));
  if (!changed("judgement").every(judgeOf)) {
    tell("Enter your name first, so that the report can say who decided.");
    byId("reviewer").focus();
    return;
  }
  if (changed("name").some((field) => /^\s*\d+\s*$/.test(valueOf(field)))) {
    tell("A concept's name is only a number, which could be taken for another concept. Add a word.");
    return;
  }
  const file = new Blob([JSON.stringify(reviewDocument(), null, 2) + "\n"], { type: "application/json" });
  make("a", { href: URL.createObjectURL(file), download: data.file }).click();
  for (const field of editedFields()) {
    const by = field[2] === "judgement" ? judgeOf(field) : undefined;
    setValue(field, valueOf(field), { saved: valueOf(field), by });
  }
  tell(`Your browser is saving ${data.file}. Run the command below on it, or send it to someone who can.`);
}

async function openReview(file) {
  const review = await file.text().then(JSON.parse).catch(() => null);
  if (review?.format !== data.review.format || review.version !== data.review.version) {
    tell(`${file.name} is not a review that this page can read. Choose a file that it has saved.`);
    return;
  }
  if (review.run !== data.review.run) {
    tell(`${file.name} is a review of another run. Open it in that run's report.`);
    return;
  }
  const values = valuesIn(review);
  const clashes = values.filter(([field, value]) => editOf(field) && valueOf(field) !== value);
  if (clashes.length && !confirm(`This file would replace ${clashes.length} of your changes. Open it?`)) return;
  const isMerge = ([field]) => field[2] === "merged_into";
  for (const each of values) {
    const [field, value, by] = each;
    setValue(field, isMerge(each) ? "" : value, { saved: value, by });
  }
  for (const [[, part], whole] of values.filter(isMerge)) {
    if (whole !== "") merge(Number(part), whole);
  }
  showMerges();
  tell(`Opened ${file.name}.`);
}
