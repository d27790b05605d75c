// The labels that the user gives, and their table. One script joins this, cards.js and controls.js.

const $ = (selector, parent = document) => parent.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const knownClasses = new Set(data.classes);
const givenClasses = new Set([...data.classes, ...data.images.map((image) => image.label)]);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// The work maps an image's key, or a group's title, to its label. An empty label leaves it out.

const STORAGE_KEY = `clvit:${data.id}`;
const undoSteps = [];
let work = new Map();
let lastLabel = ""; // The one that was typed last, to repeat on other images.

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    $("#unstored").hidden = false; // Storage is turned off, or full.
  }
}

function loadWork() {
  withStorage((storage) => (work = new Map(JSON.parse(storage.getItem(STORAGE_KEY)))));
  refresh();
}

// Sets each [key, label], where an undefined label removes the key. Returns the inverse.
function apply(changes) {
  const inverse = changes.map(([key]) => [key, work.get(key)]);
  for (const [key, label] of changes) label === undefined ? work.delete(key) : work.set(key, label);
  withStorage((storage) => storage.setItem(STORAGE_KEY, JSON.stringify([...work])));
  return inverse;
}

// All that is typed into one `field` at a time is one step to undo.
function change(changes, field) {
  if (!changes.length) return;
  const inverse = apply(changes);
  if (!field || undoSteps.at(-1)?.field !== field) undoSteps.push({ inverse, field });
  refresh(field);
}

function typedIn(field) {
  lastLabel = field.value.trim().normalize();
  return lastLabel;
}

function undo() {
  apply(undoSteps.pop()?.inverse ?? []);
  refresh();
}

const givenLabel = (image) => image.label ?? work.get(image.group) ?? "";
const labelOf = (image) =>
  image.path && work.has(image.key) ? work.get(image.key) : givenLabel(image);
const isOpen = ({ image, suggestion }) =>
  suggestion && image.path && !work.has(image.key) && !work.has(image.group);

// The model knows an image by its content, so identical files must have one label. But one of them
// may be left out alone.
const sameContent = Map.groupBy(data.images, (image) => image.content ?? image.key);
const twinsOf = (image) => sameContent.get(image.content ?? image.key);

function relabelling(image, label) {
  const follows = (twin) => twin === image || (label && stateOf(twin) !== "omitted");
  return twinsOf(image)
    .filter((twin) => twin.path && follows(twin))
    .map((twin) => [twin.key, label]);
}

function stateOf(image) {
  if (!image.path) return "";
  const label = labelOf(image);
  if (!label) return work.has(image.key) ? "omitted" : "";
  if (label !== image.label) return "changed";
  return work.has(image.key) ? "kept" : "";
}

// The table

// An apostrophe keeps a spreadsheet from running a cell as a formula. `clvit learn` takes it off.
const csvCell = (text) => `"${text.replace(/^(?='*[=+@-])/, "'").replaceAll('"', '""')}"`;
const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const isInTable = (image) => image.path && labelOf(image);

function save() {
  if ($("#save").disabled) return;
  const rows = data.images.filter(isInTable).sort((a, b) => (a.path < b.path ? -1 : 1));
  const lines = rows.map((one) => [one.path, labelOf(one).trim(), one.split].map(csvCell).join());
  // Without the byte order mark, Excel does not read the file as UTF-8.
  const table = new Blob([`\ufeff${[data.header.join(), ...lines].join("\r\n")}\r\n`], {
    type: "text/csv",
  });
  const link = Object.assign(document.createElement("a"), { download: data.table });
  link.href = URL.createObjectURL(table);
  link.click();

  const taught = rows.filter((image) => image.split === "train");
  const distinct = [...new Map(taught.map((image) => [twinsOf(image), image])).values()];
  const moved = distinct.filter((image) => image.learned && image.learned !== labelOf(image));
  const added = distinct.filter((image) => !image.learned);
  const classes = new Set(taught.map(labelOf).filter((label) => !knownClasses.has(label)));
  $("#effect").textContent = [
    `The table lists ${counted(rows.length, "image")}.`,
    moved.length && `The command below relabels ${counted(moved.length, "learned image")}.`,
    added.length && `It teaches the model up to ${counted(added.length, "further image")}.`,
    classes.size && `New classes: ${[...classes].join(", ")}.`,
    rows.length > taught.length && "Test images are only scored, and never learned.",
  ]
    .filter(Boolean)
    .join(" ");
  $("#learn").textContent = `clvit learn ${data.model} ~/Downloads/${data.table} --relabel`;
  const unwanted = data.images.filter(
    (image) => image.learned && twinsOf(image).every((twin) => stateOf(twin) === "omitted"),
  );
  $("#withdraw").hidden = !unwanted.length;
  $("#forget").textContent = [
    "clvit forget",
    data.model,
    ...unwanted.map((one) => shellWord(one.path)),
  ].join(" ");
  $("#saved").showModal();
}
