// Choosing, previewing and downloading files. No file is ever interpreted as markup.

import { renderDialogHeader, renderError } from "./components.js";
import { call, uploadFile } from "./connection.js";
import { $, h, render } from "./dom.js";
import { formatSize } from "./format.js";
import { showError } from "./notice.js";

const MAX_PREVIEW_BYTES = 256000;
const dialog = $("#file-dialog");
let previewedFile = null;

export async function uploadFiles(files) {
  const uploadIds = [];
  for (const file of files) uploadIds.push(await uploadFile(file));
  return uploadIds;
}

/** Renders an Attach button and the chosen `files`. `onChange` receives the new list. */
export function renderFilePicker(files, onChange) {
  function onchange({ target }) {
    const addedFiles = [...target.files];
    target.value = "";
    onChange([...files, ...addedFiles]);
  }
  function renderChosenFile(file, index) {
    const onclick = () => onChange(files.toSpliced(index, 1));
    const attributes = { type: "button", onclick, "aria-label": `Remove ${file.name}` };
    return h("button.file", attributes, `${file.name} · ${formatSize(file.size)} ✕`);
  }
  const onclick = ({ currentTarget }) => currentTarget.nextSibling.click();
  return [
    h("button.attach", { type: "button", onclick }, "Attach"),
    h("input", { type: "file", multiple: "", hidden: "", onchange }),
    files.length > 0 && h("div.files", files.map(renderChosenFile)),
  ];
}

/** Renders the files of `record`. `part` is "request_attachments" or "attachments". */
export function renderAttachments(record, part) {
  const buttons = record[part].map((file, index) => {
    const onclick = () => openPreview(file, { number: record.number, part, index });
    return h(
      "button.file",
      { title: file.path, onclick },
      `${file.name} · ${formatSize(file.size)}`,
    );
  });
  return buttons.length > 0 && h("div.files", buttons);
}

/** Renders a button that downloads `source`: `{number, part, index}` of a body or an attachment. */
export function renderDownloadButton(source, label, onError = showError) {
  async function download() {
    const { url } = await call("create_download", source);
    h("a", { href: url, download: "" }).click();
  }
  return h("button.small", { onclick: () => download().catch(onError) }, label);
}

async function openPreview(file, source) {
  const showContent = (content) =>
    previewedFile === file &&
    render(
      dialog,
      renderDialogHeader(h("h2", file.name), h("span.hint", formatSize(file.size))),
      content,
      h("footer", renderDownloadButton(source, "Download", showFailure)),
    );
  const showFailure = (error) => showContent(renderError(error));
  previewedFile = file;
  showContent(h("p.hint", "Loading…"));
  dialog.showModal();
  await loadPreview(file, source).then(showContent, showFailure);
}

async function loadPreview(file, source) {
  if (file.size === 0) return h("p.hint", "The file is empty.");
  const { url, is_image } = await call("create_download", source);
  if (is_image) return h("img.file-preview", { src: url, alt: file.name });
  const response = await fetch(url, { headers: { Range: `bytes=0-${MAX_PREVIEW_BYTES - 1}` } });
  if (!response.ok) throw new Error((await response.json()).error.message);
  const text = await response.text();
  if (text.includes("\0")) return h("p.hint", "A binary file has no preview.");
  return [
    h("pre.file-preview", { tabindex: 0 }, text),
    file.size > MAX_PREVIEW_BYTES && h("p.hint", `The first ${formatSize(MAX_PREVIEW_BYTES)}.`),
  ];
}
