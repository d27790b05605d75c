// Draws the images. Users' text enters the page as text or as an attribute, and never as HTML.

const painters = []; // Each brings one card or one heading up to date.
const cardOf = new WeakMap();
const copyOf = (template) => $(`template#${template}`).content.firstElementChild.cloneNode(true);
const nameOf = (image) => image.path ?? image.name;
const thumbnailUrl = (image) => image.jpeg && `data:image/jpeg;base64,${image.jpeg}`;
const fileUrl = (image) =>
  image.path?.startsWith("/") &&
  `file://${image.path.split("/").map(encodeURIComponent).join("/")}`;

// The field that is being typed in keeps its text, and the list of classes waits until it is done.
function refresh(typing) {
  for (const paint of painters) paint(typing);
  const counts = { changed: 0, kept: 0, omitted: 0, "": 0 };
  for (const image of data.images) counts[stateOf(image)]++;
  const parts = [
    counts.changed && counted(counts.changed, "new label"),
    counts.kept && `${counts.kept.toLocaleString("en")} kept`,
    counts.omitted && `${counts.omitted.toLocaleString("en")} left out`,
  ];
  $("#status").textContent = parts.filter(Boolean).join(", ") || "No changes yet";
  $("#undo").disabled = !undoSteps.length;
  $("#reset").disabled = !work.size;
  $("#save").disabled = !data.images.some(isInTable);
  if (typing) return;
  const labels = new Set([...givenClasses, ...work.values()]);
  $("#classes").replaceChildren(
    ...[...labels]
      .filter(Boolean)
      .sort()
      .map((label) => new Option(label)),
  );
}

function keepPainted(paint) {
  painters.push(paint);
  paint();
}

// Shows the first of the `urls` that loads.
function show(img, urls) {
  const [url, ...rest] = urls.filter(Boolean);
  img.alt = url ? "" : "This image cannot be shown.";
  img.onerror = () => show(img, rest);
  url ? (img.src = url) : img.removeAttribute("src");
}

// Draws the `first` items, and more on request, so that a page of any size opens at once.
function drawInBatches(list, items, draw, first, later) {
  const more = Object.assign(document.createElement("button"), { className: "more" });
  const add = (count) => {
    const drawn = items.slice(list.children.length, list.children.length + count).map(draw);
    list.append(...drawn);
    const left = items.length - list.children.length;
    more.textContent = `Show more (${left.toLocaleString("en")} left)`;
    more.hidden = !left;
    return drawn[0];
  };
  more.onclick = () => {
    const next = add(later);
    ($(".card", next) ?? next).focus();
  };
  list.after(more);
  add(first);
}

function drawCard(card) {
  const { image, suggestion } = card;
  const element = copyOf("card"),
    field = $("input", element),
    accept = $("[data-action=accept]", element);
  cardOf.set(element, card);
  if (card.anchor) element.id = card.anchor;
  show($("img", element), [thumbnailUrl(image), fileUrl(image)]);
  $("b", element).textContent = card.note ?? "";
  $("bdi", element).textContent = nameOf(image).split("/").at(-1);
  $(".picture", element).title = $(".caption", element).title = nameOf(image);
  accept.textContent = accept.title = `Accept ${suggestion}`;
  $("[data-action=keep]", element).title = image.label ? `Keep ${image.label}` : "Put it back";
  accept.hidden = !suggestion || !image.path;
  $(".choices", element).hidden = field.disabled = !image.path;
  field.oninput = () => change(relabelling(image, typedIn(field)), field);
  keepPainted((typing) => {
    const label = labelOf(image),
      state = stateOf(image);
    const isNew = state === "changed" && !knownClasses.has(label);
    const changed = isNew ? "New class" : image.label ? `Was ${image.label}` : "Labelled";
    const badge = { kept: "Kept", omitted: "Left out", changed }[state] ?? "";
    if (field !== typing) field.value = label;
    element.dataset.state = state;
    element.ariaLabel = [nameOf(image), label, badge, suggestion && `suggested: ${suggestion}`]
      .filter(Boolean)
      .join(", ");
    accept.disabled = label === suggestion;
    $(".badge", element).textContent = badge;
    $("[data-action=keep]", element).hidden = !image.label && state !== "omitted";
  });
  return element;
}

function drawShelf(shelf, first) {
  const element = copyOf("shelf"),
    field = $(".name", element),
    acceptAll = $(".accept-all", element);
  $("h3", element).textContent = shelf.title;
  $("h3", element).hidden = !shelf.title;
  $(".note", element).textContent = [counted(shelf.cards.length, "image"), shelf.note]
    .filter(Boolean)
    .join(", ");
  field.hidden = !shelf.isGroup;
  field.ariaLabel = `Name of ${shelf.title}`;
  field.oninput = () => change([[shelf.title, typedIn(field) || undefined]], field);
  acceptAll.onclick = () => {
    change(shelf.cards.filter(isOpen).flatMap((card) => relabelling(card.image, card.suggestion)));
    $(".card", element).focus(); // The button has just gone.
  };
  keepPainted((typing) => {
    const open = shelf.cards.filter(isOpen).length;
    acceptAll.textContent = `Accept ${counted(open, "suggestion")}`;
    acceptAll.hidden = !open;
    if (shelf.isGroup && field !== typing) field.value = work.get(shelf.title) ?? "";
  });
  drawInBatches($(".cards", element), shelf.cards, drawCard, first, data.firstCards);
  $(".card", element).tabIndex = 0;
  return element;
}
