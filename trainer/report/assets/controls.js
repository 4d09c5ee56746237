// Controls. Each shows a part of the state, and changes it.

const LIST_PART = 100;

/** A choice among `options` for the state's `name`. `resets` are the changes that come with it. */
function select(name, options, chosen, resets = {}, ariaLabel = name) {
  const onchange = (event) => go({ ...resets, [name]: options[event.target.selectedIndex].id });
  const items = options.map(({ id, label }) => h("option", { selected: id === chosen }, label));
  return h("select", { key: name, ariaLabel, onchange }, items);
}

function searchBox(tab, placeholder, resets = {}) {
  const oninput = (event) => {
    record({ ...resets, [`search.${tab}`]: event.target.value || null }, `search.${tab}`);
    clearTimeout(entry.drawing);
    entry.drawing = setTimeout(render, TYPING_PAUSE_MS);
  };
  // Enter, or leaving the box, ends a search. The next gets another entry in the history.
  const onchange = () => (entry.gesture = null);
  const text = { placeholder, ariaLabel: placeholder, value: searchOf(tab), maxLength: LONGEST_SEARCH };
  return h("input", { type: "search", ...text, oninput, onchange });
}

function matcher(text) {
  return new RegExp(text.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"), "i");
}

/** Where the drawn part of a long list ends: after whole parts, and at least `needed` items. */
const endOf = (name, part, needed = 1) => Math.ceil(Math.max(numberOf(`more.${name}`, 1, 1e8) ?? 0, needed) / part) * part;

/** A button that makes a list longer. It then moves away or goes, so the focus passes to the new item on its `side`. */
function moreButton(label, side, changes, gesture) {
  const onclick = ({ currentTarget }) => {
    const neighbour = currentTarget[side === "nextSibling" ? "previousSibling" : "nextSibling"];
    go(changes, gesture);
    if (neighbour[side].tabIndex < 0) neighbour[side].tabIndex = -1;
    neighbour[side].focus();
  };
  return h("button.more", { key: side, onclick }, label);
}

/** A long list is drawn a part at a time, from `start` to `end`. */
function growing(name, items, draw, part, start = 0, end = endOf(name, part)) {
  const button = (label, side, from, to) => moreButton(label, side, { [`from.${name}`]: from, [`more.${name}`]: to }, `more.${name}`);
  return [
    start > 0 && button(`Show earlier (${format(start)} left)`, "previousSibling", start - part, end),
    items.slice(start, end).map((item, place) => draw(item, start + place)),
    end < items.length && button(`Show more (${format(items.length - end)} left)`, "nextSibling", start || null, end + part),
  ];
}

/** A list of which one item is open beside it, and named by the state's `name`. The arrow keys move through it. */
function chooser(name, items, chosen, draw, resets) {
  const place = items.indexOf(chosen);
  // To draw all that comes before an item far down would take seconds.
  const first = Math.min(place, numberOf(`from.${name}`, 0, 1e8) ?? (place < endOf(name, LIST_PART) ? 0 : place));
  const [start, end] = [Math.floor(first / LIST_PART) * LIST_PART, endOf(name, LIST_PART, place + 1)];
  const drawn = { [`from.${name}`]: start || null, [`more.${name}`]: end > LIST_PART ? end : null };
  const open = ({ id }, gesture) => go({ ...resets, [name]: id, ...drawn }, gesture);
  const button = (item, index) => {
    const onkeydown = (event) => {
      const next = items[index + { ArrowDown: 1, ArrowUp: -1 }[event.key]];
      if (!next) return;
      event.preventDefault();
      open(next, name);
      document.querySelector(".item.chosen").focus({ preventScroll: true });
    };
    const properties = { key: item.id, ariaCurrent: item === chosen ? "true" : null, onclick: () => open(item), onkeydown };
    return h(item === chosen ? "button.item.chosen" : "button.item", properties, draw(item));
  };
  return h("div.card.list", { choice: `${place} ${chosen.id}` }, growing(name, items, button, LIST_PART, start, end));
}

/** Scroll the list, and not the page, to an item that is newly chosen or has moved. */
function revealChosen() {
  const list = document.querySelector(".list");
  if (!list || list.revealed === list.choice) return;
  list.revealed = list.choice;
  const [frame, item] = [list, list.querySelector(".chosen")].map((element) => element.getBoundingClientRect());
  const bottom = frame.top + item.height < innerHeight ? Math.min(frame.bottom, innerHeight) : frame.bottom;
  list.scrollTop += Math.min(item.top - frame.top, 0) + Math.max(item.bottom - bottom, 0);
}
