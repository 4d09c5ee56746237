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

/** How many items of a long list are drawn: whole parts, and at least `needed` items. */
const lengthOf = (name, part, needed = 1) => Math.ceil(Math.max(numberOf(`more.${name}`, 1, 1e8) ?? 0, needed) / part) * part;

/** A long list is drawn a part at a time. */
function growing(name, items, draw, part, length = lengthOf(name, part)) {
  const onclick = ({ currentTarget }) => {
    const last = currentTarget.previousSibling;
    go({ [`more.${name}`]: length + part }, `more.${name}`);
    // The button has moved away, or is gone.
    if (last.nextSibling.tabIndex < 0) last.nextSibling.tabIndex = -1;
    last.nextSibling.focus({ preventScroll: true });
  };
  const left = items.length - length;
  return [items.slice(0, length).map(draw), left > 0 && h("button.more", { onclick }, `Show more (${format(left)} left)`)];
}

/** A list of which one item is open beside it, and named by the state's `name`. The arrow keys move through it. */
function chooser(name, items, chosen, draw, resets) {
  const place = items.indexOf(chosen);
  const length = lengthOf(name, LIST_PART, place + 1);
  const open = ({ id }, gesture) => go({ ...resets, [name]: id, [`more.${name}`]: length > LIST_PART ? length : null }, gesture);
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
  return h("div.card.list", { choice: `${place} ${chosen.id}` }, growing(name, items, button, LIST_PART, length));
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
