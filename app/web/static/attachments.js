// The images of a message that is being written: chosen, pasted or dropped.

import { report } from "./banner.js";
import { byId, element } from "./dom.js";

// A phone's photo would fill the tab's storage, and travels again with every later message.
const KEPT_AS_IT_IS = { types: ["image/png", "image/jpeg", "image/webp", "image/gif"], bytes: 400_000 };
const LONGEST_SIDE = 1536; // pixels

export const thumbnail = (url, index) => element("img", { src: url, alt: `Attached image ${index + 1}` });

export class Attachments {
  ready = Promise.resolve(); // until every file that was added has been read
  #images;
  #tray;
  #onChange;

  /** Shows them in `tray`, and takes those that are pasted into `field`. */
  constructor(tray, field, images, onChange = () => {}) {
    this.#tray = tray;
    this.#onChange = onChange;
    this.images = images;
    field.addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // A spreadsheet's cells come as text and as a picture of it.
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.add(files);
    });
  }

  /** As data URLs. */
  get images() {
    return this.#images;
  }

  set images(urls) {
    this.#images = urls;
    const items = urls.map((url, index) => {
      const onclick = () => (this.images = urls.toSpliced(index, 1));
      const remove = element("button", { type: "button", ariaLabel: `Remove image ${index + 1}`, onclick }, "×");
      return element("span", {}, thumbnail(url, index), remove);
    });
    this.#tray.replaceChildren(...items);
    this.#onChange(urls);
  }

  add(files) {
    if (byId("attach").hidden) return report(new Error("This model takes no images."));
    for (const file of files) {
      this.ready = this.ready
        .then(() => readImage(file))
        .then((url) => (this.images = [...this.images, url]))
        .catch(() => report(new Error(`${file.name} is not an image that this browser can read.`)));
    }
  }
}

async function readImage(file) {
  const bitmap = await createImageBitmap(file); // upright, whichever way the camera was held
  if (KEPT_AS_IT_IS.types.includes(file.type) && file.size <= KEPT_AS_IT_IS.bytes) {
    return new Promise((resolve, reject) => {
      const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
      reader.readAsDataURL(file);
    });
  }
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const context = element("canvas", { width, height }).getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" }); // JPEG has no transparency
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return context.canvas.toDataURL("image/jpeg", 0.85);
}
