// Receives an image file from the file chooser, the clipboard or a drop.

import { getElement } from './dom.js';

// Spreadsheets and word processors copy a bitmap of the selection along with its text. A file
// manager or a browser adds only the file's name, path or URL.
function getPastedFile({ clipboardData, target }) {
  const [file] = clipboardData.files;
  const text = clipboardData.getData('text/plain').trim();
  if (!file || !text) return file;
  const isReference = text.includes(file.name) || /^(https?|file):\S+$/.test(text);
  return isReference && !target.matches('textarea, #search input') ? file : null;
}

export function listenForImages(onImage) {
  const input = getElement('file');
  const takeChosenFile = () => {
    const [file] = input.files;
    input.value = ''; // otherwise choosing the same file again would fire no event
    if (file) onImage(file);
  };
  const takeEventFile = (event, file) => {
    if (!file) return;
    event.preventDefault();
    onImage(file);
  };
  input.addEventListener('change', takeChosenFile);
  takeChosenFile(); // chosen before this script ran
  document.addEventListener('paste', (event) => takeEventFile(event, getPastedFile(event)));
  document.addEventListener('drop', (event) => takeEventFile(event, event.dataTransfer.files[0]));
  document.addEventListener('dragover', (event) => {
    if (event.dataTransfer.types.includes('Files')) event.preventDefault();
  });
}
