// The status bar: the latest running task, or else the last task's error, or else the summary.

import { getElement } from './dom.js';

const tasks = new Set();
let summary = getElement('status').textContent;
let errorMessage = null;

function renderStatus() {
  const task = [...tasks].at(-1);
  getElement('status').textContent = task?.message ?? errorMessage ?? summary;
  getElement('status').classList.toggle('error', !task && errorMessage !== null);
  getElement('progress').hidden = !task;
}

export function setSummary(message) {
  summary = message;
  errorMessage = null;
  renderStatus();
}

// Displays `message` while `action` runs. Resolves to false if it fails or is aborted.
export async function runTask(message, action) {
  const task = { message };
  tasks.add(task);
  errorMessage = null;
  renderStatus();
  try {
    await action();
    return true;
  } catch (error) {
    if (error.name !== 'AbortError') errorMessage = error.message;
    return false;
  } finally {
    tasks.delete(task);
    renderStatus();
  }
}
