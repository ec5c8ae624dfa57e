// The rules for scores: their unit, their thresholds, and how the scores of tiles and frames are merged.

export const NONE = "none of these";
// Below every float32. The server then drops nothing, so a new threshold needs no new request.
export const NO_THRESHOLD = -1e39;

export const isPercent = (model) => model?.recipe?.activation.value !== "none";
export const scoreText = (score, model) => (isPercent(model) ? `${(100 * score).toFixed(1)}%` : score.toPrecision(4));
// Turns a threshold in the unit that the page shows into a score.
export const asScore = (threshold, model) => (isPercent(model) ? Number((threshold / 100).toPrecision(12)) : threshold);

// Marks the predictions that reach their threshold, and puts those first. Without `threshold`, the model's own apply.
export function judged(predictions, model, threshold) {
  const byLabel = new Map(Object.entries(model.min_score_by_label ?? {}));
  const given = threshold === undefined ? undefined : asScore(threshold, model);
  const passes = ({ label, score }) => score >= (given ?? byLabel.get(label) ?? model.min_score ?? NO_THRESHOLD);
  return predictions.map((each) => ({ ...each, passes: passes(each) })).sort((a, b) => b.passes - a.passes);
}

// Each class's best score among several results, with the region and the frame where it was found.
export function merged(results) {
  const best = new Map();
  for (const { predictions = [], region, frame, seconds } of results) {
    for (const each of predictions) {
      if (!(best.get(each.index)?.score >= each.score)) best.set(each.index, { region, frame, seconds, ...each });
    }
  }
  return [...best.values()].sort((a, b) => b.score - a.score || a.index - b.index);
}

// One entry for each frame of a video, whose tiles are merged. A frame fails if any of its tiles does.
export function byFrame(results) {
  const frames = new Map();
  for (const each of results) frames.set(each.frame, [...(frames.get(each.frame) ?? []), each]);
  return [...frames.values()].map((tiles) => {
    const error = tiles.find((each) => each.error)?.error.detail;
    return { frame: tiles[0].frame, seconds: tiles[0].seconds, error, predictions: error ? [] : merged(tiles) };
  });
}
