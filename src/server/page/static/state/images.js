// An image file as a data URL that is small enough to store, and to send with every turn.

const LONGEST_SIDE = 1536;
const SMALL_BYTES = 512 * 1024;

export async function readImage(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  const pen = canvas.getContext("2d");
  pen.fillStyle = "white"; // what is transparent would turn black
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  const lossless = canvas.toDataURL("image/png");
  return lossless.length <= SMALL_BYTES ? lossless : canvas.toDataURL("image/jpeg", 0.9);
}
