// Builds elements, and brings those on the page up to date. Text only ever becomes text nodes.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) (node.handlers ??= {})[name] = node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

export const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// An element that `draw` fills once it is on the page, and so has a width.
export function canvas(attributes, draw) {
  return Object.assign(h("div", { ...attributes, "data-canvas": true }), { draw });
}

// Makes `parent` hold the like of `children`, and touches only what differs. So the focus, selected
// text, what was typed and what was unfolded all outlast an update.
export function update(parent, ...children) {
  updateChildren(parent, h("div", {}, children));
  for (const node of parent.querySelectorAll("[data-canvas]")) {
    // An empty one would make the page shorter for a moment, and so scroll it.
    node.style.minHeight = `${node.offsetHeight}px`;
    node.replaceChildren();
    node.draw(node);
    node.style.minHeight = "";
  }
}

const keyOf = (node) => node.dataset?.key;

function updateChildren(old, fresh) {
  const wanted = [...fresh.childNodes];
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const node of [...old.childNodes].filter(keyOf)) {
    if (keys.has(keyOf(node))) keyed.set(keyOf(node), node);
    else node.remove();
  }
  let place = old.firstChild;
  for (const node of wanted) {
    const twin = keyOf(node) ? keyed.get(keyOf(node)) : place && !keyOf(place) ? place : null;
    const fits = twin?.nodeName === node.nodeName;
    if (fits) updateNode(twin, node);
    if (twin && twin === place) {
      place = place.nextSibling;
      if (!fits) twin.replaceWith(node);
    } else {
      old.insertBefore(fits ? twin : node, place);
    }
  }
  while (place) {
    const next = place.nextSibling;
    place.remove();
    place = next;
  }
}

function updateNode(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value == null) old.removeAttribute(name);
    else old.setAttribute(name, value);
    if (name === "value" && old.nodeName === "INPUT") old.value = value ?? "";
  }
  for (const name of Object.keys({ ...old.handlers, ...fresh.handlers })) {
    old[name] = fresh.handlers?.[name] ?? null;
  }
  [old.handlers, old.draw] = [fresh.handlers, fresh.draw];
  if (!fresh.draw) updateChildren(old, fresh);
}
