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

// Like replaceChildren, but it changes only what differs, at any depth. So a selection, a click, the focus and the
// place to which a block is scrolled all survive while a reply grows.
export function setChildren(parent, wanted) {
  const present = [...parent.childNodes];
  for (const [index, node] of wanted.entries()) {
    if (index >= present.length) {
      parent.append(node);
    } else if (!present[index].isEqualNode(node)) {
      update(present[index], node);
    }
  }
  for (const extra of present.slice(wanted.length)) {
    extra.remove();
  }
}

function update(present, wanted) {
  if (present instanceof Text && wanted instanceof Text && wanted.data.startsWith(present.data.trimEnd())) {
    // A block of code grows in front of its last newline.
    const kept = present.data.trimEnd().length;
    present.replaceData(kept, present.length - kept, wanted.data.slice(kept));
  } else if (present instanceof HTMLButtonElement) {
    // A button never turns into another under a finger. One that says "Copied" for a moment is still the same.
    if ((present.dataset.label ?? present.textContent) !== wanted.textContent) {
      present.replaceWith(wanted);
    }
  } else if (present.cloneNode().isEqualNode(wanted.cloneNode())) {
    setChildren(present, [...wanted.childNodes]);
  } else {
    present.replaceWith(wanted);
  }
}

export function isUsable(control) {
  return control.getClientRects().length > 0 && !control.disabled;
}
