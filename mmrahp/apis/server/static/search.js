// Searches the server's index for a triplet, and lists the matching images.

import { LatestRequest, postJson, sendRequest } from './api.js';
import { createElement, createRow, formatCount, getElement } from './dom.js';
import { runTask, setSummary } from './status.js';

const searchRequest = new LatestRequest();

function createHitItem({ id, name, graph }, onOpen) {
  const [{ subject, predicate, object, score }] = graph.relations;
  const alt = `${graph.objects[subject].label} ${predicate} ${graph.objects[object].label}`;
  const thumbnail = createElement('img', { loading: 'lazy', src: `api/hits/${id}/thumbnail`, alt });
  const button = createElement('button', { title: name }, thumbnail, createRow('span', name, score));
  button.addEventListener('click', () => {
    for (const other of getElement('hits').querySelectorAll('button')) other.ariaPressed = other === button;
    onOpen(id, name);
  });
  return createElement('li', {}, button);
}

export async function initializeSearch(onOpen) {
  const { image_count: imageCount } = await (await sendRequest('index')).json();
  getElement('search').hidden = false;
  getElement('index-size').textContent = `${formatCount(imageCount, 'image')}, for a triplet such as person, riding, horse`;
  setSummary('Search the index, or choose an image.');
  getElement('search-form').addEventListener('submit', (event) => {
    event.preventDefault();
    const names = [...new FormData(event.target).values()].map((name) => name.trim());
    // A whole triplet may also be typed into one field.
    const typed = names.filter(Boolean);
    const query = typed.length === 1 && typed[0].includes(',') ? typed[0] : names.map((name) => name || '*');
    const signal = searchRequest.restart();
    getElement('hits').replaceChildren();
    runTask('Searching…', async () => {
      const hits = await (await postJson('search', { query }, signal)).json();
      getElement('hits').replaceChildren(...hits.map((hit) => createHitItem(hit, onOpen)));
      setSummary(hits.length
        ? `${formatCount(hits.length, 'image')}, best first. Select one to open it.`
        : 'No image matches. Try more general names, or leave a field empty.');
    });
  });
}
