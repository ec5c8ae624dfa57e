// Shows, in the side panel, what the chosen model sees of one image.

import { picture } from "./api.js";
import { choices } from "./choices.js";
import { byId, show } from "./page.js";
import { inUploadTurn } from "./turns.js";

let request = new AbortController();
let shown = [];

// Without a card, hides the picture.
export async function showCrop(card) {
  const { model, version } = choices();
  const wanted = [card?.result, model, version];
  if (wanted.every((each, place) => each === shown[place])) return;
  shown = wanted;
  request.abort();
  const { signal } = (request = new AbortController());
  const [image, caption] = byId("crop").children;
  byId("crop").hidden = true;
  if (!card) return;
  const fetched = async () => (await picture("preview", card.file, { model, version }, signal)).blob();
  const blob = await inUploadTurn(fetched, signal).catch(() => {}); // The panel itself says why a model is not there.
  if (!blob || signal.aborted) return;
  await show(image, blob);
  caption.textContent = `What ${model} sees of ${card.name}`;
  byId("crop").hidden = signal.aborted;
}
