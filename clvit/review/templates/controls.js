// Handles the mouse and the keyboard, and starts the page.

const ACTIONS = {
  accept: ({ image, suggestion }) => suggestion && change(relabelling(image, suggestion)),
  keep: ({ image }) => change(relabelling(image, image.label)),
  repeat: ({ image }) => lastLabel && change(relabelling(image, lastLabel)),
  omit: ({ image }) => change(relabelling(image, "")),
  enlarge({ image }) {
    show($("#viewer img"), [fileUrl(image), thumbnailUrl(image)]);
    $("#viewer-path").textContent = nameOf(image);
    $("#viewer").showModal();
  },
};

function focusNext(element, step, isVertical) {
  const cards = [...document.querySelectorAll(".card")],
    place = cards.indexOf(element);
  const ahead = step > 0 ? cards.slice(place + 1) : cards.slice(0, place).reverse();
  if (!isVertical) return ahead[0]?.focus();
  const box = (card) => card.getBoundingClientRect(),
    here = box(element);
  const top = ahead.find((card) => box(card).top !== here.top)?.getBoundingClientRect().top;
  const gap = (card) => Math.abs(box(card).left - here.left);
  ahead
    .filter((card) => box(card).top === top)
    .sort((a, b) => gap(a) - gap(b))[0]
    ?.focus();
}

function keysOf(element) {
  const decide = (action) => () => (ACTIONS[action](cardOf.get(element)), focusNext(element, 1));
  return {
    a: decide("accept"),
    k: decide("keep"),
    r: decide("repeat"),
    x: decide("omit"),
    arrowright: () => focusNext(element, 1),
    arrowleft: () => focusNext(element, -1),
    arrowdown: () => focusNext(element, 1, true),
    arrowup: () => focusNext(element, -1, true),
    enter: () => ($("input", element).focus(), $("input", element).select()),
    " ": () => ACTIONS.enlarge(cardOf.get(element)),
  };
}

addEventListener("keydown", (event) => {
  const { target } = event,
    key = event.key?.toLowerCase(),
    card = target.closest(".card");
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || $("dialog[open]"))
    return;
  let keys = { u: undo, s: save, ...(target === card && keysOf(card)) };
  if (target.matches("input")) {
    const leave = () => (card ?? $(".card", target.closest(".shelf"))).focus();
    keys = { enter: leave, escape: leave };
  }
  if (!Object.hasOwn(keys, key)) return;
  event.preventDefault();
  keys[key]();
});

addEventListener("click", ({ target }) => {
  const action = target.closest("[data-action]")?.dataset.action,
    card = target.closest(".card");
  if (!action) return;
  card.focus();
  ACTIONS[action](cardOf.get(card));
});

// Tab stops at one card of each shelf, and at that card's controls. The arrow keys reach the others.
addEventListener("focusin", ({ target }) => {
  const card = target.closest(".card");
  if (!card) return;
  for (const stop of card.parentNode.querySelectorAll("[tabindex='0']")) stop.tabIndex = -1;
  for (const stop of [card, ...card.querySelectorAll("input, button")]) stop.tabIndex = 0;
});

addEventListener("change", () => {
  delete undoSteps.at(-1)?.field;
  refresh();
});
addEventListener("storage", ({ key }) => key === STORAGE_KEY && loadWork()); // From another tab.
addEventListener(
  "beforeunload",
  (event) => work.size && !$("#unstored").hidden && event.preventDefault(),
);
$("#undo").onclick = undo;
$("#save").onclick = save;
$("#reset").onclick = () =>
  confirm("Discard all your changes on this page?") && change([...work.keys()].map((key) => [key]));

data.sections.forEach((shelves, place) => {
  for (const shelf of shelves) {
    for (const card of shelf.cards) {
      card.image = data.images[card.image];
      if (shelf.isGroup) card.image.group = shelf.title;
    }
  }
  const first = Math.max(Math.ceil(data.firstCards / shelves.length), 14);
  drawInBatches(
    $(`#section${place + 1} .shelves`),
    shelves,
    (shelf) => drawShelf(shelf, first),
    30,
    30,
  );
});
loadWork();
