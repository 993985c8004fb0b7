// Small tools for building the page. Text given to them is never read as HTML.

export function byId(id) {
  return document.getElementById(id);
}

export function element(tag, className, text = "") {
  const made = document.createElement(tag);
  made.className = className;
  made.textContent = text;
  return made;
}

// Leaves equal text alone, so that it stays selected and a screen reader does not repeat it.
export function setText(target, text) {
  if (target.textContent !== text) {
    target.textContent = text;
  }
}

// Like replaceChildren, but it keeps what is already right. A selection or a click survives while a reply grows.
export function setChildren(parent, wanted) {
  const present = [...parent.childNodes];
  for (const [index, node] of wanted.entries()) {
    if (index >= present.length) {
      parent.append(node);
    } else if (!present[index].isEqualNode(node)) {
      present[index].replaceWith(node);
    }
  }
  for (const extra of present.slice(wanted.length)) {
    extra.remove();
  }
}
