// Element construction and in-place updates. Strings become text nodes or attribute values only.

const SVG_TAGS = new Set(["svg", "g", "path", "circle", "rect", "text", "title"]);
const propertiesByElement = new WeakMap();

export const $ = (selector, root = document) => root.querySelector(selector);

/**
 * Creates an element, hyperscript style: `h("p.hint", {title}, "text", child)`.
 * False and null attributes and children are omitted. Event handlers and `props` are assigned as
 * properties.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  const properties = {};
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function" || name === "props") properties[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  propertiesByElement.set(Object.assign(element, properties), properties);
  for (const node of toNodes(children)) element.append(node);
  return element;
}

function toNodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : new Text(child)));
}

/**
 * Updates the children of `parent` to match `children`. Nodes with the same tag, first class and
 * `data-key` are reused, which preserves focus, selection and typed text.
 */
export function render(parent, ...children) {
  const focused = document.activeElement;
  const focusAncestors = parent.contains(focused) ? listFocusableAncestors(focused) : null;
  patchChildren(parent, toNodes(children));
  if (!focusAncestors || document.activeElement === focused) return;
  // Focus a container, not a sibling button: a repeated Enter must not act on another message.
  const candidates = [focused, ...focusAncestors, ...document.querySelectorAll(".pane")];
  candidates.find((element) => element.checkVisibility())?.focus({ preventScroll: true });
}

function listFocusableAncestors(element) {
  const ancestor = element.parentElement?.closest("[tabindex], dialog");
  return ancestor ? [ancestor, ...listFocusableAncestors(ancestor)] : [];
}

const getKey = (node) => `${node.nodeName} ${node.classList?.[0]} ${node.dataset?.key}`;

function patchChildren(parent, newNodes) {
  const newKeys = new Set(newNodes.map(getKey));
  const reusableByKey = Map.groupBy([...parent.childNodes], getKey);
  for (const [key, nodes] of reusableByKey) {
    if (!newKeys.has(key)) nodes.splice(0).forEach((node) => node.remove());
  }
  let cursor = parent.firstChild;
  for (const newNode of newNodes) {
    const existing = reusableByKey.get(getKey(newNode))?.shift();
    if (existing) patchNode(existing, newNode);
    if (existing === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(existing ?? newNode, cursor);
  }
  for (const node of [...reusableByKey.values()].flat()) node.remove();
}

function patchNode(existing, newNode) {
  if (existing instanceof Text) {
    if (existing.data !== newNode.data) existing.data = newNode.data;
    return;
  }
  for (const { name } of [...existing.attributes]) {
    if (!newNode.hasAttribute(name) && name !== "open") existing.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) {
    if (existing.getAttribute(name) !== value) existing.setAttribute(name, value);
  }
  Object.assign(existing, propertiesByElement.get(newNode));
  // A custom element owns its children.
  if (existing.localName.includes("-")) existing.update();
  else patchChildren(existing, [...newNode.childNodes]);
}
