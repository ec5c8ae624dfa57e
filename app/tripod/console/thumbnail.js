// A card's picture. The browser's own rendering comes first, and the server's replaces it once the card is in view.
// Browsers cannot show HEIC or TIFF, and they turn some files otherwise than the server does, such as a WebP with an
// EXIF orientation. So regions are dragged only on the server's picture, which has the pixels that regions count.

import { picture } from "./api.js";
import { button, element, show } from "./page.js";
import { onDrag, outline } from "./region.js";
import { inUploadTurn } from "./turns.js";

const inView = new WeakMap();
const observer = new IntersectionObserver(
  (entries) => entries.forEach(({ target, isIntersecting }) => inView.get(target)(isIntersecting)),
  { rootMargin: "50% 0px" },
);

export class Thumbnail {
  #card;
  #dragged;
  #life = new AbortController();
  #media;
  #frame = element("div", "frame");
  #select = button("Select a region", () => this.#setSelecting(this.#select.ariaPressed !== "true"), "link");
  #isInView = false;
  #isAsked = false;
  // The width and height of the upright image, once the server has given them.
  #size;
  #region;

  // `dragged` is called with each region that the user drags.
  constructor(card, dragged) {
    [this.#card, this.#dragged] = [card, dragged];
    this.#setMedia(card.isVideo ? "video" : "img").src = URL.createObjectURL(card.file);
    this.#select.hidden = true;
    this.element = element("div", "picture", this.#frame, this.#select);
    inView.set(this.element, (isInView) => ((this.#isInView = isInView), this.#fetch()));
    observer.observe(this.element);
  }

  refresh() {
    const { region, isVideo, predictions: [best] } = this.#card;
    this.highlight(region ?? (best?.passes && !isVideo ? best.region : undefined));
    this.#fetch();
  }

  highlight(region) {
    this.#region = region;
    if (this.#size) outline(this.#frame, this.#size, region);
  }

  seek(seconds) {
    if (this.#media.matches("video") && seconds != null) this.#media.currentTime = seconds;
  }

  discard() {
    this.#life.abort();
    observer.unobserve(this.element);
    URL.revokeObjectURL(this.#media.src);
  }

  #setMedia(tag) {
    URL.revokeObjectURL(this.#media?.src);
    const own = tag === "video" ? { controls: true, muted: true, preload: "metadata" } : { alt: "", draggable: false, loading: "lazy" };
    const media = (this.#media = Object.assign(element(tag, "thumbnail"), own));
    media.onerror = () => ((media.hidden = true), this.#fetch());
    this.#frame.replaceChildren(media);
    return media;
  }

  async #fetch() {
    const { file, result, isVideo } = this.#card;
    if (this.#isAsked || !this.#isInView || !result || (isVideo && !this.#media.hidden)) return;
    this.#isAsked = true;
    const { signal } = this.#life;
    const query = { model: result.model, version: result.version, whole: true };
    const fetched = async () => {
      if (!this.#isInView) throw new Error("The card has been scrolled past.");
      const response = await picture("preview", file, query, signal);
      return [await response.blob(), response.headers.get("Tripod-Image-Size").split("x").map(Number)];
    };
    try {
      const [blob, size] = await inUploadTurn(fetched, signal, true);
      await show(Object.assign(this.#setMedia("img"), { loading: "eager" }), blob);
      this.#size = size;
    } catch {
      this.#isAsked = false; // It is tried again when the card next changes or comes into view.
      return;
    }
    this.highlight(this.#region);
    if (isVideo) return;
    this.#select.hidden = false;
    onDrag(this.#frame, this.#size, (region) => {
      this.highlight(this.#region);
      if (region) (this.#setSelecting(false), this.#dragged(region));
    });
  }

  // A finger that moves over the picture scrolls the page, unless the user has asked to select.
  #setSelecting(isOn) {
    Object.assign(this.#select, { ariaPressed: isOn, textContent: isOn ? "Now drag over the picture" : "Select a region" });
    this.#frame.classList.toggle("selecting", isOn);
  }
}
