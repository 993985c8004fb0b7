// Puts text on the clipboard, and says so on the button that asked for it.

const SAY_FOR_MS = 1500;

export async function copy(text, button) {
  const worked = await write(text);
  button.dataset.label ??= button.textContent;
  button.textContent = worked ? "Copied" : "Could not copy";
  setTimeout(() => {
    button.textContent = button.dataset.label;
  }, SAY_FOR_MS);
}

async function write(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return writeByCommand(text);
  }
}

// A page that comes over plain HTTP from another machine has no navigator.clipboard.
function writeByCommand(text) {
  function fill(event) {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }
  document.addEventListener("copy", fill);
  const worked = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return worked;
}
