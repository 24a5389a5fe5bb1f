// Creates elements. Text always becomes a text node, never markup.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createRow(tag, text, score) {
  return createElement(
    tag,
    { className: 'row' },
    createElement('span', { className: 'text' }, text),
    createElement('span', { className: 'score' }, score?.toFixed(3) ?? ''),
  );
}

export const formatCount = (count, noun) => `${count.toLocaleString('en')} ${noun}${count === 1 ? '' : 's'}`;
