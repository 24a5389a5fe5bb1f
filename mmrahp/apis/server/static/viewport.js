// Zooms the diagram inside a scroll container, which provides touch and keyboard panning.

import { getElement } from './dom.js';

const MIN_INITIAL_SCALE = 0.85; // edge labels of 12.75 px
const MAX_FIT_SCALE = 1.25;
const MAX_SCALE = 3;
const ZOOM_STEP = 1.3;
const WHEEL_PIXELS_PER_DOUBLING = 250;
const MIN_DRAG_PIXELS = 4;

const viewport = getElement('viewport');
const svg = getElement('diagram');
let size = [1, 1];
let scale = 1;

// The offset size includes any scrollbars, which disappear when the diagram fits.
const getFitScale = () =>
  Math.min((viewport.offsetWidth - 4) / size[0], (viewport.offsetHeight - 4) / size[1], MAX_FIT_SCALE);

function getCenter(element) {
  const { x, y, width, height } = element.getBoundingClientRect();
  return [x + width / 2, y + height / 2];
}

// Keeps the diagram's point at the client coordinates (x, y) in place.
function setScale(requested, [x, y] = getCenter(viewport)) {
  const before = svg.getBoundingClientRect();
  const previous = scale;
  scale = Math.min(Math.max(requested, getFitScale()), MAX_SCALE);
  svg.setAttribute('width', size[0] * scale);
  svg.setAttribute('height', size[1] * scale);
  const after = svg.getBoundingClientRect();
  const ratio = scale / previous;
  viewport.scrollBy(after.x + (x - before.x) * ratio - x, after.y + (y - before.y) * ratio - y);
}

export function centerInViewport(element) {
  const [target, center] = [element, viewport].map(getCenter);
  viewport.scrollBy(target[0] - center[0], target[1] - center[1]);
}

// Fits a new diagram if its labels stay readable, and otherwise centers its best edge.
export function resetViewport(diagramSize) {
  size = diagramSize;
  setScale(Math.max(getFitScale(), MIN_INITIAL_SCALE));
  centerInViewport(svg.querySelector('.edge[tabindex]') ?? svg);
}

getElement('zoom-in').addEventListener('click', () => setScale(scale * ZOOM_STEP));
getElement('zoom-out').addEventListener('click', () => setScale(scale / ZOOM_STEP));
getElement('zoom-fit').addEventListener('click', () => setScale(getFitScale()));

// A pinch on a trackpad also arrives as a wheel event with `ctrlKey`.
viewport.addEventListener('wheel', (event) => {
  if (!event.ctrlKey) return;
  event.preventDefault();
  setScale(scale * 2 ** (-event.deltaY / WHEEL_PIXELS_PER_DOUBLING), [event.clientX, event.clientY]);
}, { passive: false });

let pinchDistance = 0;
for (const type of ['touchstart', 'touchmove']) {
  viewport.addEventListener(type, (event) => {
    if (event.touches.length !== 2) return;
    if (event.cancelable) event.preventDefault();
    const [first, second] = event.touches;
    const distance = Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY);
    const midpoint = [(first.clientX + second.clientX) / 2, (first.clientY + second.clientY) / 2];
    if (type === 'touchmove' && pinchDistance) setScale((scale * distance) / pinchDistance, midpoint);
    pinchDistance = distance;
  }, { passive: false });
}

let dragDistance = 0;
svg.addEventListener('pointermove', (event) => {
  if (event.pointerType !== 'mouse' || event.buttons !== 1) {
    dragDistance = 0;
    return;
  }
  dragDistance += Math.hypot(event.movementX, event.movementY);
  if (dragDistance < MIN_DRAG_PIXELS) return;
  svg.setPointerCapture(event.pointerId); // also keeps the release from clicking an edge
  viewport.scrollBy(-event.movementX, -event.movementY);
});
