// The controls with which the reader names, judges and annotates. One field may have several.

const MERGE_CHOICES = 200;
let radioGroups = 0;

/** Tie an input to a field of the review. `showReview` keeps it up to date. */
function bind(input, field) {
  input.dataset.field = JSON.stringify(field);
  input.oninput = () => {
    setShownValue(field, input.value);
    showReview();
  };
  showValue(input);
  return input;
}

function showValue(input) {
  const value = shownValue(JSON.parse(input.dataset.field));
  if (input.type === "radio") input.checked = input.value === value;
  else if (input !== document.activeElement) input.value = value;
}

function noteControl(field, title = "Note") {
  return make("label", { className: "wide" }, title, bind(make("textarea", { rows: 1 }), field));
}

function nameControl(concept) {
  const input = make("input", { type: "text", maxLength: data.maxNameLength });
  return make("label", {}, "Name", bind(input, conceptField(concept, "name")));
}

function judgementControl(group, subject) {
  const name = `judgement-${radioGroups++}`;
  const choices = [["expected", "Expected"], ["unexpected", "Unexpected"], ["", "Undecided"]];
  const labels = choices.map(([value, text]) => {
    const input = make("input", { type: "radio", name, value });
    return make("label", {}, bind(input, [group, subject, "judgement"]), text);
  });
  return make("fieldset", {}, make("legend", {}, "Should the model go by this?"), ...labels);
}

/** Return a line that says what was decided and by whom. Print shows it in place of the controls. */
function decisionLine(group, subject) {
  const text = decisionOn(group, subject);
  return make("p", { className: "decision", "data-decision": JSON.stringify([group, subject]) }, text);
}

function decisionOn(group, subject) {
  const deciding = decidingField([group, subject, "judgement"]);
  const text = valueOf([group, subject, "note"]);
  return [
    deciding && `Marked as ${valueOf(deciding)} by ${judgeOf(deciding) || "the reviewer"}.`,
    text && `Note: ${text}`,
  ].filter(Boolean).join(" ");
}

/** Return the controls for a finding's kind, or for a concept. */
function reviewControls(group, subject, ...others) {
  const controls = [...others, judgementControl(group, subject), noteControl([group, subject, "note"])];
  return [make("div", { className: "controls" }, ...controls), decisionLine(group, subject)];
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
    setValue(conceptField(part, "merged_into"), "");
    showMerges(whole);
  });
}
