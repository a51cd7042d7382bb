// The page's data, and helpers for building elements. The scripts of this folder are joined into
// one, in the order that pages.py gives. Text only ever enters the page as text, never as HTML.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const caseById = new Map(data.cases.map((each) => [each.id, each]));
const conceptByNumber = new Map(data.concepts.map((each) => [each.number, each]));

/** Make an element. A property such as "aria-label" becomes an attribute. */
function make(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-") || name === "role") element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...children.filter(Boolean));
  return element;
}

function button(text, onclick, properties = {}) {
  return make("button", { type: "button", onclick, ...properties }, text);
}

function note(text) {
  return make("p", { className: "note" }, text);
}

function counted(count, noun, plural = `${noun}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
}

function unique(items) {
  return [...new Set(items)];
}

function listed(items) {
  return new Intl.ListFormat("en-GB").format(unique(items));
}

/** Put a name on one line, as the store does. */
function tidyName(text) {
  return text.normalize().replace(/\s+/g, " ").trim();
}

/** Put a text into the form in which searches compare it. */
function searchable(text) {
  return text.normalize("NFKC").toLowerCase().trim();
}

/** Fill a container with the first items, followed by a button that adds as many again. */
function showPaged(container, items, pageSize, build) {
  let shown = 0;
  const more = button("", () => addPage()[0].querySelector("button, input")?.focus());
  more.className = "more";
  function addPage() {
    const added = items.slice(shown, shown + pageSize).map((item) => build(item));
    shown += added.length;
    more.before(...added);
    more.textContent = `Show more (${(items.length - shown).toLocaleString("en")} not shown)`;
    if (shown === items.length) more.remove();
    return added;
  }
  container.replaceChildren(more);
  addPage();
  return container;
}
