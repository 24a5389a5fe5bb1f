// The fields of a graph request. Only edited values are sent, and they survive a reload.

import { getElement } from './dom.js';

const STORAGE_KEY = 'mmrahp.controls';
const TYPING_DEBOUNCE_MS = 700; // otherwise each partly typed name would be encoded
const SLIDER_DEBOUNCE_MS = 120;
const VOCABULARY_FIELDS = ['objects', 'predicates'];

const slider = getElement('threshold');
const values = { objects: null, predicates: null, threshold: null, top: null }; // null: the default
let defaults = null;
let automaticThreshold = 0;
let onChange = null;

function useStorage(action) {
  try {
    action(localStorage);
  } catch {
    // The browser blocks site data, or its quota is full. The page works without persistence.
  }
}

const roundThreshold = (value) => Number(value.toPrecision(3));

function renderControls() {
  for (const field of VOCABULARY_FIELDS) {
    const text = values[field] ?? defaults[field].join(', ');
    if (getElement(field).value !== text) getElement(field).value = text;
  }
  for (const field of [...VOCABULARY_FIELDS, 'threshold']) getElement(`reset-${field}`).disabled = values[field] === null;
  getElement('top').value = values.top ?? '';
  const threshold = values.threshold ?? automaticThreshold;
  // Scores concentrate near zero, so the slider's position is their square root.
  if (roundThreshold(slider.value ** 2) !== threshold) slider.value = Math.sqrt(threshold);
  const text = `${roundThreshold(threshold)}${values.threshold === null ? ' (automatic)' : ''}`;
  getElement('threshold-value').textContent = slider.ariaValueText = text;
}

export function setControl(field, value, delay = 0) {
  values[field] = value;
  useStorage((storage) => storage.setItem(STORAGE_KEY, JSON.stringify(values)));
  renderControls();
  onChange(delay);
}

// Without a threshold, the server relaxes its default for an image with few relations.
export function setAppliedThreshold(threshold) {
  automaticThreshold = values.threshold === null ? threshold : defaults.threshold;
  renderControls();
}

export function getRequest() {
  return { ...values, objects: values.objects?.trim() || null, predicates: values.predicates?.trim() || null };
}

// `listener` receives the milliseconds for which to wait for further edits.
export function initializeControls(serverDefaults, listener) {
  [defaults, onChange, automaticThreshold] = [serverDefaults, listener, serverDefaults.threshold];
  useStorage((storage) => Object.assign(values, JSON.parse(storage.getItem(STORAGE_KEY))));
  for (const field of VOCABULARY_FIELDS) {
    const textarea = getElement(field);
    if (textarea.value) values[field] = textarea.value; // typed before the defaults arrived
    textarea.addEventListener('input', () => setControl(field, textarea.value, TYPING_DEBOUNCE_MS));
  }
  for (const field of [...VOCABULARY_FIELDS, 'threshold']) {
    getElement(`reset-${field}`).addEventListener('click', () => setControl(field, null));
  }
  slider.addEventListener('input', () => setControl('threshold', roundThreshold(slider.value ** 2), SLIDER_DEBOUNCE_MS));
  getElement('top').addEventListener('change', ({ target }) => setControl('top', Number(target.value) || null));
  getElement('top').options[0].text = `Deduplicated, at most ${defaults.max_relations}`;
  renderControls();
}
