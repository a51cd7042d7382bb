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

/** Show the reader's own note or judgement. Without one of those, show the judgement that holds. */
function showValue(input) {
  const [given, field] = JSON.parse(input.dataset.field);
  const topic = wholeTopic(given);
  const own = standingOn(topic, field).filter((each) => each.by === reviewer);
  if (field === "judgement") input.checked = input.value === (judgementOf(topic, own) || judgementOf(topic));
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
  const labels = choices.map(([value, text]) => {
    const input = bind(make("input", { type: "radio", name, value }), topic, "judgement");
    // A click, unlike a change, also lets the reader agree with what someone else has chosen.
    [input.onclick, input.oninput] = [input.oninput, null];
    return make("label", {}, input, text);
  });
  return make("fieldset", {}, make("legend", {}, "Should the model go by this?"), ...labels);
}

/** Return the controls for a finding or a concept. */
function reviewControls(topic, ...others) {
  return make("div", { className: "controls" }, ...others, judgementControl(topic), noteControl(topic));
}

/** Return a place that says what was decided and by whom. Print shows it in place of the controls. */
function decisionPlace(topic) {
  return make("div", { className: "decision", "data-decision": JSON.stringify(topic) }, ...decisionsOn(topic));
}

/** Return a line for each judgement and note on a topic, and the buttons that settle a dispute. */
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
  const settle = (value) => button(`Settle as ${value}`, () => {
    say(topic, "judgement", value, { forAll: true });
    showReview();
  });
  const dispute = !isDisputed(topic) ? [] : [
    make("div", { className: "dispute" }, "They disagree, so unexpected holds until someone settles it."),
    make("div", { className: "actions" }, settle("expected"), settle("unexpected")),
  ];
  return [...unique(lines.filter(Boolean)).map((line) => make("div", {}, line)), ...dispute];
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
