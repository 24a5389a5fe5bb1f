// Says why a graph is empty or truncated, and offers the change that shows more.

import { setControl } from './controls.js';
import { getElement } from './dom.js';

// Returns the advice that `showResult` takes, with a `summary` for the status bar, or null.
export function getAdvice({ graph, empty_reason: reason, best_score: bestScore }, request, defaults) {
  if (reason) {
    const text = `No relations: ${reason}.`;
    if (bestScore !== undefined) {
      const action = () => setControl('threshold', Number((bestScore / 2).toPrecision(2)));
      return { text, summary: 'Try a lower threshold.', label: 'Lower the threshold', action };
    }
    const action = request.objects && (() => setControl('objects', null));
    return { text, summary: 'Try other object names.', label: 'Use the default objects', action };
  }
  const limit = request.top ?? defaults.max_relations;
  if (graph.relations.length < limit) return null;
  const top = [...getElement('top').options].map(({ value }) => Number(value)).find((value) => value > limit);
  const action = top && (() => setControl('top', top));
  return { text: `Limited to the best ${limit} relations.`, summary: 'That is the limit.', label: 'Show more', action };
}
