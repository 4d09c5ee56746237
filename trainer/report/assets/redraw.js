// A redraw changes the elements that are there, and does not replace them. So they keep the keyboard's focus, the
// caret and their scroll positions.

// Siblings with the same identity are matched in order.
const identityOf = (node) => `${node.nodeName} ${node.classList?.[0]} ${node.key}`;
// What an element holds beside its attributes.
const PROPERTIES = ["onclick", "onchange", "oninput", "onkeydown", "choice", "chart"];

/** Make the children of `parent` equal those of `wanted`, which is used up. */
function redraw(parent, wanted) {
  const unmatched = groupedBy(parent.childNodes, identityOf);
  const children = [...wanted.childNodes].map((node) => {
    const kept = unmatched.get(identityOf(node))?.shift();
    if (kept) update(kept, node);
    return kept ?? node;
  });
  for (const node of [...unmatched.values()].flat()) {
    if (node instanceof Element) [node, ...node.querySelectorAll(".plot")].filter((plot) => plot.chart).forEach(discardPlot);
    node.remove();
  }
  // An element that is moved loses the focus, so the others move around the one that has it.
  const focused = children.findIndex((child) => child.parentNode === parent && child.contains(document.activeElement));
  let next = parent.firstChild;
  children.forEach((child, place) => {
    if (child === next || place === focused) next = child.nextSibling;
    else parent.insertBefore(child, next);
  });
}

function update(node, wanted) {
  if (node instanceof Text) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return;
  }
  for (const name of PROPERTIES) if (node[name] !== wanted[name]) node[name] = wanted[name];
  // The rest of a chart is plotly's.
  if (node.chart) return;
  for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name) && name !== "tabindex") node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  const { value, checked, selectedIndex } = wanted;
  redraw(node, wanted);
  if (node instanceof HTMLSelectElement) node.selectedIndex = selectedIndex;
  if (node instanceof HTMLInputElement) Object.assign(node, { checked }, node.value !== value && { value });
}
