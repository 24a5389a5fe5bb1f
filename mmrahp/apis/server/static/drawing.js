// Draws the boxes and the diagram as SVG. Class names become text nodes, never markup.

const MIN_TAG_SCALE = 0.9; // box labels of 12.6 px

function addElement(parent, name, attributes = {}, text = '') {
  const element = document.createElementNS('http://www.w3.org/2000/svg', name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function addLabel(parent, { centre: [x, y], size: [width, height], text, color }, rx) {
  addElement(parent, 'rect', { x: x - width / 2, y: y - height / 2, width, height, rx, fill: color ?? 'none' });
  addElement(parent, 'text', { x, y }, text);
}

// The two tags of a selected pair are always displayed, so one moves if they collide.
function separateBounds(bounds, other, canvasHeight) {
  const [left, top, right, bottom] = bounds;
  if (right <= other[0] || other[2] <= left || bottom <= other[1] || other[3] <= top) return bounds;
  const height = bottom - top;
  const newTop = other[3] + height <= canvasHeight ? other[3] : other[1] - height;
  return [left, newTop, right, newTop + height];
}

// `pair` holds the two object indices of the selected relation, if there is one.
export function drawImage(svg, href, { diagram: { nodes }, tag_layouts: layouts }, pair) {
  svg.style.aspectRatio = layouts.at(-1).size.join(' / ');
  const frame = svg.getBoundingClientRect();
  const isReadable = ({ size }) => Math.min(frame.width / size[0], frame.height / size[1]) >= MIN_TAG_SCALE;
  const { size, image_bounds: [imageLeft, , imageRight, height], tags } = layouts.findLast(isReadable) ?? layouts[0];
  svg.setAttribute('viewBox', `0 0 ${size.join(' ')}`);
  // The image element is kept, since a new one would flicker.
  const image = svg.querySelector('image') ?? addElement(svg, 'image', { preserveAspectRatio: 'none' });
  if (image.getAttribute('href') !== href) image.setAttribute('href', href);
  image.setAttribute('x', imageLeft);
  image.setAttribute('width', imageRight - imageLeft);
  image.setAttribute('height', height);
  while (image.nextSibling) image.nextSibling.remove();
  const frames = addElement(svg, 'g'); // under every tag
  let selectedBounds = null;
  nodes.forEach((node, nodeIndex) => {
    const { box: [x1, y1, x2, y2], leader, collides } = tags[nodeIndex];
    let { bounds } = tags[nodeIndex];
    const isSelected = pair?.includes(node.index);
    if (isSelected) selectedBounds = bounds = selectedBounds ? separateBounds(bounds, selectedBounds, size[1]) : bounds;
    const classes = `box ${isSelected ? 'selected' : pair ? 'dim' : ''}`;
    const outline = { class: 'frame', x: x1, y: y1, width: x2 - x1, height: y2 - y1, stroke: node.color };
    addElement(addElement(frames, 'g', { class: classes }), 'rect', outline);
    const layer = { class: `${classes} ${collides ? 'collides' : ''}` };
    addElement(addElement(frames, 'g', layer), 'polyline', { class: 'leader', points: leader.join(' '), stroke: node.color });
    const [left, top, right, bottom] = bounds;
    const label = { ...node, centre: [(left + right) / 2, (top + bottom) / 2], size: [right - left, bottom - top] };
    addLabel(addElement(svg, 'g', layer), label, 0);
  });
}

// `tripletTexts` names each relation for screen readers.
export function drawDiagram(svg, diagram, tripletTexts, onSelect) {
  svg.replaceChildren();
  svg.setAttribute('viewBox', `0 0 ${diagram.size.join(' ')}`);
  const lines = addElement(svg, 'g', { 'aria-hidden': true }); // under every label
  for (const edge of diagram.edges) {
    const shared = { class: edge.novel ? 'edge novel' : 'edge', 'data-relation': edge.index };
    const line = addElement(lines, 'g', shared);
    const label = addElement(svg, 'g', { ...shared, tabindex: 0, role: 'button', 'aria-label': tripletTexts[edge.index] });
    for (const group of [line, label]) group.addEventListener('click', () => onSelect(edge.index));
    label.addEventListener('keydown', (event) => {
      if (event.key !== 'Enter' && event.key !== ' ') return;
      event.preventDefault();
      onSelect(edge.index);
    });
    const [x, y] = edge.path.at(-1);
    const shaft = edge.path.filter(([px, py]) => Math.hypot(px - x, py - y) > 7);
    const [lastX, lastY] = shaft.at(-1);
    const angle = (Math.atan2(y - lastY, x - lastX) * 180) / Math.PI;
    addElement(line, 'polyline', { class: 'hit-area', points: edge.path.join(' ') });
    addElement(line, 'polyline', { class: 'line', points: shaft.join(' ') });
    addElement(line, 'polygon', { points: '0,0 -11,5 -11,-5', transform: `translate(${x} ${y}) rotate(${angle})` });
    addLabel(label, edge, 9);
  }
  for (const node of diagram.nodes) {
    addLabel(addElement(svg, 'g', { class: 'node', 'data-object': node.index }), node, 9);
  }
}
