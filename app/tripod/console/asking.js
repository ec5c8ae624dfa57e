// Gets one file's answer: builds the request, waits out a server that is away, and words refusals for this page.

import { classify, problem } from "./api.js";
import { chosenName, modelCalled } from "./choices.js";
import { nextAnswer, waitingFor } from "./health.js";
import { describe } from "./models.js";
import { byFrame, merged, NO_THRESHOLD } from "./scores.js";

const PASSING = ["unreachable", "unauthorized", "no_device", "queue_full"];
// While the server says that it is well. Waiting for one that is not has no limit.
const MOST_TRIES = 8;
// The most that Labels allows, so that a change of Labels needs no new request.
const KEPT_LABELS = 100;
const REWORDED = [
  [/\?classes=/, "This model chooses among words. Type some under Classes, and retry."],
  [/softmax over one class/, "Type at least two classes, with commas between them, and retry."],
  [/--max-frames/, "This video has more frames than the server takes at once. Raise Seconds between frames, and retry."],
];

export function queryFor({ isVideo, region }, { tiles, every, ...others }) {
  const isTiled = tiles && !region;
  return {
    ...others,
    region: region?.join(),
    tiles: isTiled ? "auto" : undefined,
    every: isVideo ? every : undefined,
    combine: isTiled && !isVideo ? "max" : undefined,
  };
}

// `say` is told what the file is waiting for. A `query` that names no model gets the chosen one, once there is one.
export async function answerFor(file, query, signal, say) {
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw problem("unreadable", "The browser cannot read this file. If it has moved or changed, add it again.");
  });
  for (let tries = 1; ; tries++) {
    while (waitingFor()) {
      signal.throwIfAborted();
      say(`Waiting for ${waitingFor()}…`);
      await nextAnswer();
    }
    query.model ??= chosenName();
    try {
      return await fetchAnswer(file, query, signal);
    } catch (error) {
      signal.throwIfAborted();
      if (!PASSING.includes(error.code) || tries === MOST_TRIES) throw problem(error.code, reworded(error));
      await nextAnswer();
    }
  }
}

async function fetchAnswer(file, query, signal) {
  // Where labels have thresholds of their own, any class may be the best one that passes.
  const listed = modelCalled(query.model);
  const top_k = Object.keys(listed?.min_score_by_label ?? {}).length ? Math.max(KEPT_LABELS, listed.classes) : KEPT_LABELS;
  const { results, ...about } = await classify(file, { ...query, top_k, min_score: NO_THRESHOLD }, signal);
  const answered = results.filter(({ error }) => !error);
  const frames = query.every ? byFrame(results) : undefined;
  return {
    ...about,
    details: await describe(about.model, about.version),
    device: [...new Set(answered.map(({ device }) => device))].join(),
    fallback: answered.some(({ fallback }) => fallback),
    warnings: [...new Set([about, ...results].flatMap(({ warnings }) => warnings ?? []))],
    predictions: merged(frames ?? results),
    frames,
  };
}

function reworded({ code, message }) {
  if (code === "not_an_image") return `${message.split(";")[0]}; choose an image or a video, or convert this file.`;
  if (code === "empty_image") return "This file is empty; copy it again.";
  return REWORDED.find(([pattern]) => pattern.test(message))?.[1] ?? message;
}
