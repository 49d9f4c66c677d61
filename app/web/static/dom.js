export const byId = (id) => document.getElementById(id);

/** Strings among the children become text nodes, never markup. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** A small button beside a message. A click on it bubbles up as an "action" event with its name. */
export function actionButton(caption, label, name) {
  const onclick = ({ target }) => announce(target, name);
  return element("button", { type: "button", ariaLabel: label, onclick }, caption);
}

export function announce(node, name, details = {}) {
  node.dispatchEvent(new CustomEvent("action", { bubbles: true, detail: { name, ...details } }));
}
