// The controls with which the reader names, judges and annotates. One field may have several.

const MERGE_CHOICES = 200;
let radioGroups = 0;

/** Tie an input to a field of a topic. `showReview` keeps it up to date. */
function bind(input, topic, field) {
  input.dataset.field = JSON.stringify([topic, field]);
  input.oninput = () => {
    say(wholeTopic(topic), field, input.value);
    showReview();
  };
  showValue(input);
  return input;
}

function wholeTopic([about, subject]) {
  return [about, wholeOf(subject)];
}

/** Show a concept's name, or the reader's own note or judgement. */
function showValue(input) {
  const [given, field] = JSON.parse(input.dataset.field);
  const topic = wholeTopic(given);
  const own = saidBy(reviewer, topic, field);
  if (field === "judgement") input.checked = input.value === judgementOf(topic, own);
  else if (input !== document.activeElement) input.value = field === "name" ? nameOf(topic[1]) : (own.at(-1)?.value ?? "");
}

function noteControl(topic, title = "Your note") {
  return make("label", { className: "wide" }, title, bind(make("textarea", { rows: 1 }), topic, "note"));
}

function nameControl(concept) {
  const input = make("input", { type: "text", maxLength: data.maxNameLength });
  return make("label", {}, "Name", bind(input, ["concept", concept], "name"));
}

function judgementControl(topic) {
  const name = `judgement-${radioGroups++}`;
  const choices = [["expected", "Expected"], ["unexpected", "Unexpected"], ["", "Undecided"]];
  const labels = choices.map(([value, text]) =>
    make("label", {}, bind(make("input", { type: "radio", name, value }), topic, "judgement"), text),
  );
  return make("fieldset", {}, make("legend", {}, "In your view, should the model go by this?"), ...labels);
}

/** Return the controls for a finding or a concept. */
function reviewControls(topic, ...others) {
  return make("div", { className: "controls" }, ...others, judgementControl(topic), noteControl(topic));
}

/** Return a place that says what was decided and by whom. Print shows it in place of the controls. */
function decisionPlace(topic) {
  return make("div", { className: "decision", "data-decision": JSON.stringify(topic) }, ...decisionsOn(topic));
}

/** Return a line for each judgement and note on a topic, and the buttons that overrule others. */
function decisionsOn(given) {
  const topic = wholeTopic(given);
  const names = unique(standingOn(topic, "name").map((each) => each.value));
  const lines = standingOn(topic).map(({ subject, field, value, by }) => {
    const who = by || "someone with no name yet";
    const which = subject === topic[1] ? "" : ` (on concept ${subject}, a part)`;
    if (field === "judgement") return `Marked as ${value} by ${who}${which}.`;
    if (field === "note") return `Note by ${who}${which}: ${value}`;
    return field === "name" && names.length > 1 && `Named “${value}” by ${who}${which}.`;
  });
  const overrule = (text, value) => button(text, () => {
    say(topic, "judgement", value, { forAll: true });
    showReview();
  });
  const shown = unique(lines.filter(Boolean)).map((line) => make("div", {}, line));
  const judges = standingOn(topic, "judgement").map((each) => each.by || "someone");
  if (isDisputed(topic)) {
    const buttons = ["expected", "unexpected"].map((value) => overrule(`Settle as ${value}`, value));
    const text = "They disagree, so unexpected holds until someone settles it.";
    shown.push(make("div", { className: "dispute" }, text, " ", ...buttons));
  } else if (standingOn(topic, "judgement").some((each) => each.by !== reviewer)) {
    shown.push(overrule(`Remove the judgement of ${listed(judges)}`, ""));
  }
  return shown;
}

/** Return the control that merges a concept into another. Those in `near` are offered first. */
function mergeControl(concept, near) {
  const all = unique([...near, ...conceptByNumber.keys()].map(wholeOf));
  const others = all.filter((each) => each !== concept).slice(0, MERGE_CHOICES);
  if (!others.length) return null;
  const options = others.map((each) => make("option", { value: each, "data-title": each }, titleOf(each)));
  const select = make("select", {}, make("option", { value: "" }, "Choose a concept"), ...options);
  const problem = make("span", { className: "problem", role: "status" });
  const confirm = button("Merge", () => {
    if (select.value === "") {
      problem.textContent = "Choose a concept first.";
      return;
    }
    merge(concept, Number(select.value));
    showMerges(concept);
  });
  return make("div", { className: "merge" }, make("label", {}, "Merge into", select), confirm, problem);
}

function separateButton(part) {
  const whole = wholeOf(part);
  return button(`Separate concept ${part}`, () => {
    separate(part);
    showMerges(whole);
  });
}
