// What follows from a review's entries, by the rules of runs/review.py.
// A topic is [about, subject], such as ["concept", 3] or ["finding", "frame"].

const RUN = ["run", null];
const review = { merges: new Map(), standing: new Map() };

function topicOf(entry) {
  return [entry.about, entry.subject];
}

/** Work out from all the entries which concepts are merged, and which entries stand. */
function readEntries(entries) {
  const withdrawn = new Set(entries.filter((each) => each.field === "withdraws").map((each) => each.value));
  const live = entries.filter((each) => each.field !== "withdraws" && !withdrawn.has(each.id));
  const merging = live.filter((each) => each.field === "merged_into");
  const undone = new Set(merging.flatMap((each) => each.replaces ?? []));
  review.merges = new Map();
  for (const each of merging) {
    const [part, whole] = [each.subject, each.value].map(wholeOf);
    if (undone.has(each.id) || whole === null || whole === part) continue;
    for (const member of [...partsOf(part), part]) review.merges.set(member, whole);
  }

  const liveById = new Map(live.map((each) => [each.id, each]));
  const replaced = new Set();
  for (const each of live) {
    for (const old of (each.replaces ?? []).map((id) => liveById.get(id)).filter(Boolean)) {
      // What was said of a merged concept hides a part's own entry only while it is a part.
      if (old.field === "merged_into" || wholeOf(old.subject) === wholeOf(each.subject)) replaced.add(old);
    }
  }
  const standing = live.filter((each) => each.value !== null && !replaced.has(each));
  review.standing = new Map();
  for (const each of standing) {
    const key = JSON.stringify(topicOf(each));
    review.standing.set(key, [...(review.standing.get(key) ?? []), each]);
  }
}

/** Return the concept that a concept is merged into, or else that concept itself. */
function wholeOf(concept) {
  return review.merges.get(concept) ?? concept;
}

function partsOf(concept) {
  return [...review.merges.keys()].filter((part) => wholeOf(part) === concept).sort((a, b) => a - b);
}

/** List the entries that stand on a topic and on any parts of it, in one field or else in all. */
function standingOn([about, subject], field) {
  const members = [subject, ...partsOf(subject)];
  const entries = members.flatMap((each) => review.standing.get(JSON.stringify([about, each])) ?? []);
  return entries.filter((each) => !field || each.field === field);
}

/** List the whole concepts, the findings and the images of which something is said. */
function reviewedTopics() {
  const topics = [...review.standing.keys()].map((key) => JSON.parse(key));
  return unique(topics.map(([about, subject]) => JSON.stringify([about, wholeOf(subject)]))).map((key) => JSON.parse(key));
}

/** Return the judgement that holds: the stricter one, and expected only if every part is. */
function judgementOf(topic, entries = standingOn(topic, "judgement")) {
  if (entries.some((each) => each.value === "unexpected")) return "unexpected";
  const covered = entries.flatMap((each) => [each.subject, ...(each.parts ?? [])]);
  return [topic[1], ...partsOf(topic[1])].every((each) => covered.includes(each)) ? "expected" : "";
}

function isDisputed(topic) {
  const entries = standingOn(topic, "judgement");
  const strict = entries.filter((each) => each.value === "unexpected");
  const isDissent = ({ by, subject }) => {
    const own = strict.filter((each) => each.by === by);
    return !own.length || own.some((each) => each.subject === subject);
  };
  return strict.length > 0 && entries.filter((each) => each.value === "expected").some(isDissent);
}

function nameOf(concept) {
  const names = standingOn(["concept", wholeOf(concept)], "name");
  return names.findLast((each) => each.subject === names[0].subject)?.value ?? "";
}

function titleOf(concept) {
  const remarks = [
    wholeOf(concept) !== concept && `part of concept ${wholeOf(concept)}`,
    nameOf(concept) && `“${nameOf(concept)}”`,
  ].filter(Boolean);
  return `Concept ${concept}` + (remarks.length ? ` (${remarks.join(", ")})` : "");
}
