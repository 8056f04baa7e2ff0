// Attachments. Content is only ever an image, audio, text or a download, so none of it can run.

const RASTER_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp", "image/avif"];
const MAX_CANVAS_PIXELS = 1200;

const fetchAttachment = async (query) => (await fetchJson("attachment", query)).base64;

/** Give each attachment of a transcript a `load` method, which calls `load(digest)`. */
function bindAttachments({ conversations = [] }, load) {
  const entries = conversations.flatMap((conversation) => conversation.entries);
  for (const attachment of entries.flatMap((entry) => entry.attachments ?? []))
    attachment.load = () => load(attachment.digest);
}

async function loadAttachment(run, trialIndex, digest) {
  if (!INITIAL_DATA.run) return fetchAttachment({ run: run.id, trial: trialIndex, digest });
  await embeddedTrials.waitForBatches(Infinity);
  const element = document.getElementById(`blob-${digest}`);
  if (!element) throw new Error("This report does not include it. Open the run in `evalkit view`.");
  return element.textContent;
}

/** Draw an SVG as pixels. Unlike an image element, a canvas cannot be opened as a document. */
async function drawSvg(url) {
  const image = Object.assign(new Image(), { src: url });
  await image.decode();
  const scale = Math.min(1, MAX_CANVAS_PIXELS / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((size) => Math.ceil(size * scale));
  const canvas = createElement("canvas", { width, height });
  canvas.getContext("2d").drawImage(image, 0, 0, width, height);
  return canvas;
}

async function renderPreview({ type, name, isText }, base64) {
  const url = `data:${type};base64,${base64}`;
  const decodeText = () =>
    new TextDecoder().decode(Uint8Array.from(atob(base64), (c) => c.charCodeAt(0)));
  if (RASTER_TYPES.includes(type)) return createElement("img", { src: url, alt: name ?? type });
  if (type.startsWith("audio/")) return createElement("audio", { src: url, controls: "" });
  if (type === "image/svg+xml") {
    return [await drawSvg(url).catch(() => null), renderDisclosure("Source", "pre", decodeText())];
  }
  return isText && renderCollapsibleText("pre", decodeText());
}

function renderAttachment(attachment) {
  const { name, type, size, fileName } = attachment;
  const label = joinParts([name, type, `${size.toLocaleString("en-US")} bytes`]);
  const caption = createElement("figcaption.muted", label);
  const figure = createElement("figure.attachment", caption);
  attachment
    .load()
    .then(async (base64) => {
      const href = `data:application/octet-stream;base64,${base64}`;
      caption.append(" ", createElement("a", { href, download: fileName }, "Download"));
      setChildren(figure, await renderPreview(attachment, base64), caption);
    })
    .catch((error) => setChildren(figure, caption, createElement("p.muted", error.message)));
  return figure;
}
