// Displays a result: its boxes, diagram and relations, the selected edge, and the downloads.
//
// A result is a graph with its layout, as the API returns them, plus the image's `name` and
// `photoUrl`, and `post(path, signal)`, which sends a request about that graph.

import { LatestRequest } from './api.js';
import { createElement, createRow, getElement } from './dom.js';
import { drawDiagram, drawImage } from './drawing.js';
import { runTask } from './status.js';
import { centerInViewport, resetViewport } from './viewport.js';

const promptsRequest = new LatestRequest();
let result = null;
let selectedIndex = null;
let isDownloading = false;

function formatTriplet({ subject, predicate, object }) {
  const getName = (index) =>
    result.diagram.nodes.find((node) => node.index === index)?.text ?? result.graph.objects[index].label;
  return `${getName(subject)} → ${predicate} → ${getName(object)}`;
}

function getSelectedPair() {
  const relation = result.graph.relations[selectedIndex];
  return relation && [relation.subject, relation.object];
}

function renderImage() {
  if (result) drawImage(getElement('image'), result.photoUrl, result, getSelectedPair());
}

function renderDownloadButtons() {
  const isUnavailable = !result || getElement('result').inert;
  getElement('download-json').disabled = isUnavailable;
  getElement('download-visualization').disabled = isUnavailable || isDownloading;
}

function highlightRelation(index) {
  promptsRequest.abort();
  selectedIndex = index;
  const pair = getSelectedPair();
  renderImage();
  for (const node of document.querySelectorAll('[data-object]')) {
    node.classList.toggle('dim', Boolean(pair) && !pair.includes(Number(node.dataset.object)));
  }
  for (const element of document.querySelectorAll('[data-relation]')) {
    const isSelected = Number(element.dataset.relation) === index;
    element.classList.toggle('selected', isSelected);
    if (element.matches('button, [role=button]')) element.ariaPressed = isSelected;
  }
  getElement('selected').textContent = pair ? formatTriplet(result.graph.relations[index]) : 'select an edge to see them';
  getElement('prompts').replaceChildren();
}

export async function selectRelation(index) {
  if (selectedIndex === index) return highlightRelation(null);
  highlightRelation(index);
  getElement('evidence').scrollIntoView({ block: 'nearest' });
  const signal = promptsRequest.restart();
  const showRows = (...rows) => getElement('prompts').replaceChildren(...rows);
  showRows(createRow('li', 'Loading…'));
  const hasSucceeded = await runTask('Selecting the region prompts…', async () => {
    const prompts = await (await result.post(`relations/${index}/prompts`, signal)).json();
    const rows = prompts.map(({ description, score }) => createRow('li', description, score));
    const placeholder = createRow('li', 'The prompt bank has no descriptions of this predicate: its name alone was scored.');
    showRows(...(rows.length ? rows : [placeholder]));
  });
  if (!hasSucceeded && !signal.aborted) highlightRelation(null); // so that selecting it again retries
}

function createRelationItem(text, index) {
  const button = createRow('button', text, result.graph.relations[index].score);
  button.dataset.relation = index;
  button.addEventListener('click', () => {
    const edge = getElement('diagram').querySelector(`[tabindex][data-relation="${index}"]`);
    if (edge) centerInViewport(edge);
    selectRelation(index);
  });
  return createElement('li', {}, button);
}

// `advice` is a `text`, with the `label` and `action` of a button that follows it.
export function showResult(newResult, advice = null) {
  result = newResult;
  Object.assign(getElement('result'), { hidden: !result, inert: false });
  renderDownloadButtons();
  if (!result) return;
  const { graph, diagram } = result;
  const tripletTexts = graph.relations.map(formatTriplet);
  getElement('advice').hidden = !advice;
  getElement('advice-text').textContent = advice?.text;
  Object.assign(getElement('advice-action'), { hidden: !advice?.action, textContent: advice?.label, onclick: advice?.action });
  const legend = diagram.edges.some((edge) => edge.novel) && 'dashed: novel predicate';
  getElement('note').textContent = [legend, diagram.note].filter(Boolean).join('; ');
  getElement('relations').replaceChildren(...tripletTexts.map(createRelationItem));
  drawDiagram(getElement('diagram'), diagram, tripletTexts, selectRelation);
  resetViewport(diagram.size);
  highlightRelation(null);
}

// Until the next result, the displayed one cannot be selected from or downloaded.
export function markResultOutdated() {
  promptsRequest.abort();
  getElement('result').inert = true;
  renderDownloadButtons();
}

function downloadBlob(blob, name, suffix) {
  const download = name.replace(/\.[^.]*$/, '') + suffix;
  const link = createElement('a', { href: URL.createObjectURL(blob), download });
  link.click();
  URL.revokeObjectURL(link.href);
}

getElement('download-json').addEventListener('click', () => {
  const { graph, name } = result;
  downloadBlob(new Blob([`${JSON.stringify({ ...graph, image: graph.image ?? name })}\n`]), name, '.json');
});
getElement('download-visualization').addEventListener('click', async () => {
  const { name, post } = result;
  isDownloading = true;
  renderDownloadButtons();
  await runTask('Drawing the visualization…', async () => downloadBlob(await (await post('picture')).blob(), name, '.graph.jpg'));
  isDownloading = false;
  renderDownloadButtons();
});
new ResizeObserver(renderImage).observe(getElement('image-frame'));
