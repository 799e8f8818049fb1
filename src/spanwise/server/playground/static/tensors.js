// Reads the tensors that the server sends as base64 of a .npy file of float32.

/** Gives nested arrays, of which the innermost are Float32Arrays. */
export function readTensor(base64) {
  const text = atob(base64);
  const start = 10 + text.charCodeAt(8) + 256 * text.charCodeAt(9); // bytes 8 and 9 hold the header's length
  const shape = text
    .slice(10, start)
    .match(/\((.*)\)/)[1]
    .match(/\d+/g)
    .map(Number);
  const bytes = new Uint8Array(text.length - start);
  for (let at = 0; at < bytes.length; at++) bytes[at] = text.charCodeAt(start + at);
  return nested(new Float32Array(bytes.buffer), shape);
}

function nested(values, [count, ...rest]) {
  if (!rest.length) return values;
  const size = values.length / count;
  return Array.from({ length: count }, (_, at) => nested(values.subarray(at * size, (at + 1) * size), rest));
}

export function mean(rows) {
  return Array.from(rows[0], (_, column) => rows.reduce((sum, row) => sum + row[column], 0) / rows.length);
}
