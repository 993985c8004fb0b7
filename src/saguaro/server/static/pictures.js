// The pictures that go with the next message. They come by paste, by drop or from the button.

import { byId, element, setText } from "./dom.js";
import { changed, state } from "./state.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MAX_BYTES = 32 * 1024 * 1024;

// Which pictures each element shows now.
const shown = new WeakMap();

export function drawAttached() {
  byId("attach").hidden = !state.canSee;
  drawPictures(byId("attached"), state.unsentPictures, remove);
}

// With `onRemove`, each has a button that calls it with the picture's place.
export function drawPictures(list, pictures, onRemove = null) {
  list.hidden = pictures.length === 0;
  const before = shown.get(list) ?? [];
  if (before.length === pictures.length && before.every((picture, index) => picture === pictures[index])) {
    return;
  }
  shown.set(list, [...pictures]);
  list.replaceChildren();
  for (const [index, picture] of pictures.entries()) {
    list.append(Object.assign(new Image(), { src: picture.url, alt: picture.name }));
    if (onRemove) {
      const button = element("button", "", "Remove");
      button.ariaLabel = `Remove ${picture.name}`;
      button.onclick = () => onRemove(index);
      list.append(button);
    }
  }
}

function remove(index) {
  state.unsentPictures.splice(index, 1);
  changed();
}

async function attach(files) {
  const problems = [];
  for (const file of files) {
    try {
      const url = await read(file);
      state.unsentPictures.push({ name: file.name, url });
    } catch (problem) {
      problems.push(`${file.name} was not added: ${problem.message}`);
    }
  }
  setText(byId("picture-problem"), problems.join(" "));
  changed();
}

async function read(file) {
  if (!state.canSee) {
    throw new Error("this model cannot see pictures.");
  }
  if (!TYPES.includes(file.type) || file.size > MAX_BYTES) {
    throw new Error("a picture is a PNG, JPEG, WebP or GIF file of at most 32 MB.");
  }
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("it could not be read."));
    reader.readAsDataURL(file);
  });
}

byId("attach").addEventListener("click", () => byId("files").click());

byId("files").addEventListener("change", (event) => {
  attach([...event.target.files]);
  event.target.value = "";
});

// A spreadsheet copies its cells both as text and as a picture, and the text is what is meant.
byId("message").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  if (files.length > 0 && !(types.includes("text/plain") && types.includes("text/html"))) {
    event.preventDefault();
    attach([...files]);
  }
});

// Without these, the browser would leave the page to show the file.
document.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) {
    event.preventDefault();
  }
});

document.addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length > 0) {
    event.preventDefault();
    attach([...event.dataTransfer.files]);
  }
});
