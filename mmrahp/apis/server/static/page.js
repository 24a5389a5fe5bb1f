// Updates the result when the image, a control or the opened search hit changes.

import { getAdvice } from './advice.js';
import { LatestRequest, Scene, postJson, sendRequest } from './api.js';
import { getRequest, initializeControls, setAppliedThreshold } from './controls.js';
import { formatCount, getElement } from './dom.js';
import { listenForImages } from './image-input.js';
import { markResultOutdated, selectRelation, showResult } from './result-view.js';
import { initializeSearch } from './search.js';
import { runTask, setSummary } from './status.js';

const uploadRequest = new LatestRequest();
const graphRequest = new LatestRequest();
let defaults = null;
let scene = null;
let upload = null; // the running upload of `scene`; editing a control does not restart it
let timer = null;

function cancelRefresh() {
  clearTimeout(timer);
  graphRequest.abort();
  markResultOutdated();
}

function setScene(newScene) {
  cancelRefresh();
  uploadRequest.abort();
  [scene, upload] = [newScene, null];
  getElement('file-name').textContent = scene.name;
  showResult(null);
}

function uploadScene() {
  const signal = uploadRequest.restart();
  return runTask(`Analyzing ${scene.name}…`, () => scene.register(signal)).finally(() => {
    if (!signal.aborted) upload = null;
  });
}

async function refreshGraph() {
  cancelRefresh();
  const [current, signal] = [scene, graphRequest.restart()];
  const isUploaded = current.id || (await (upload ??= uploadScene()));
  if (!isUploaded || signal.aborted) return;
  const request = getRequest();
  const hasOwnNames = request.objects || request.predicates;
  await runTask(hasOwnNames ? 'Predicting… A new name takes a few seconds.' : 'Predicting…', async () => {
    const post = (path, postSignal) => current.post(path, request, postSignal);
    const response = await (await post('graph', signal)).json();
    const { objects, relations } = response.graph;
    const result = { ...response, name: current.name, photoUrl: `api/scenes/${current.id}/photo`, post };
    const advice = getAdvice(response, request, defaults);
    showResult(result, advice);
    setAppliedThreshold(response.threshold);
    setSummary(`${formatCount(objects.length, 'object')}, ${formatCount(relations.length, 'relation')}. ${advice?.summary ?? ''}`);
  });
}

function scheduleRefresh(delay) {
  if (!scene) return;
  cancelRefresh();
  timer = setTimeout(refreshGraph, delay);
}

async function openFile(file) {
  setScene(Scene.fromFile(file));
  scrollTo(0, 0);
  await refreshGraph();
  if (!getElement('search').hidden) getElement('result').scrollIntoView();
}

function openHit(id, name) {
  const post = (path, signal) => postJson(`hits/${id}/${path}`, {}, signal);
  setScene(new Scene(name, (signal) => post('scene', signal)));
  const signal = graphRequest.restart();
  runTask(`Opening ${name}…`, async () => {
    const response = await (await sendRequest(`hits/${id}`, { signal })).json();
    const advice = { text: 'Only the matching triplets.', label: 'Show the whole graph', action: refreshGraph };
    showResult({ ...response, name, photoUrl: `api/hits/${id}/photo`, post }, advice);
    setSummary(`${name}: ${formatCount(response.graph.relations.length, 'matching triplet')}.`);
    getElement('result').scrollIntoView();
    selectRelation(0);
  });
}

runTask('Loading…', async () => {
  defaults = await (await sendRequest('defaults')).json();
  initializeControls(defaults, scheduleRefresh);
  listenForImages(openFile);
  if (defaults.has_index) await initializeSearch(openHit);
});
