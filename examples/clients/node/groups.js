// Groups in Tercet's wire format (docs/api.md): msgpack, with each array as little-endian bytes.
import { decode, encode } from "@msgpack/msgpack";

const FORMAT = 1;

function toBytes(values, setter) {
  const view = new DataView(new ArrayBuffer(4 * values.length));
  values.forEach((value, index) => view[setter](4 * index, value, true));
  return new Uint8Array(view.buffer);
}

function fromBytes(bytes, getter) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);
  return Array.from({ length: bytes.byteLength / 4 }, (_, index) => view[getter](4 * index, true));
}

export function encodeGroup(group) {
  const experiences = group.experiences.map(({ tokens, mask, logprobs, temperature = 1, ...rest }) => ({
    ...rest,
    tokens: toBytes(tokens, "setInt32"),
    mask: Uint8Array.from(mask),
    logprobs: logprobs && toBytes(logprobs, "setFloat32"),
    sampling: { temperature },
  }));
  return encode({ ...group, format: FORMAT, experiences }, { ignoreUndefined: true });
}

export function decodeGroup(payload) {
  const { format, ...group } = decode(payload);
  if (format !== FORMAT) throw new Error(`This client reads format ${FORMAT}, not ${format}.`);
  const experiences = group.experiences.map(({ tokens, mask, logprobs, sampling, ...rest }) => ({
    ...rest,
    tokens: fromBytes(tokens, "getInt32"),
    mask: Array.from(mask),
    logprobs: logprobs && fromBytes(logprobs, "getFloat32"),
    temperature: sampling?.temperature ?? 1,
  }));
  return { ...group, experiences };
}
