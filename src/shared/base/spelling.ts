/** Longer words are cut, since a comparison costs the product of two lengths. */
const MAX_WORD_LENGTH = 64;

/** The candidate that `word` most likely stands for. One that holds it, or is held by it, comes first. */
export function nearestWord(word: string, candidates: readonly string[]): string {
  const given = word.slice(0, MAX_WORD_LENGTH).toLowerCase();
  const scores = candidates.map((candidate) => {
    const known = candidate.toLowerCase();
    const overlaps = Math.min(known.length, given.length) > 2 && (known.includes(given) || given.includes(known));
    return editDistance(given, known) / Math.max(given.length, known.length) - Number(overlaps);
  });
  return candidates[scores.indexOf(Math.min(...scores))];
}

/** Levenshtein's, a row at a time. */
function editDistance(from: string, to: string): number {
  let above = Array.from({ length: to.length + 1 }, (_, column) => column);
  for (let row = 0; row < from.length; row++) {
    const next = [row + 1];
    for (let column = 0; column < to.length; column++) {
      next.push(Math.min(next[column] + 1, above[column + 1] + 1, above[column] + Number(from[row] !== to[column])));
    }
    above = next;
  }
  return above[to.length];
}
