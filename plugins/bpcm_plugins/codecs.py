"""Codecs that send float32 in half or about a quarter of its bytes, for both CPU and GPU."""

from typing import Any

import numpy as np

from bpcm.plugin import Element, codec

_HALF_CUDA = """
__device__ void encode(const float* values, unsigned char* block) {
  for (int i = 0; i < 32; i++) ((unsigned short*)block)[i] = HALF::store(values[i]);
}
__device__ void decode(const unsigned char* block, float* values) {
  for (int i = 0; i < 32; i++) values[i] = HALF::load(((const unsigned short*)block)[i]);
}
"""
_INT8_CUDA = """
__device__ void encode(const float* values, unsigned char* block) {
  int largest = 0;
  for (int i = 0; i < 60; i++) largest = max(largest, __float_as_int(values[i]) & 0x7FFFFFFF);
  int exponent = max((largest >> 23) - 6, 1);
  bool finite = largest < 0x7F800000;
  float inverse = __int_as_float((254 - exponent) << 23);
  ((int*)block)[15] = finite ? exponent << 23 : 0x7FC00000;
  for (int i = 0; i < 60; i++)
    ((signed char*)block)[i] = finite ? max(min((int)rintf(values[i] * inverse), 127), -127) : 0;
}
__device__ void decode(const unsigned char* block, float* values) {
  float scale = __int_as_float(((const int*)block)[15]);
  for (int i = 0; i < 60; i++) values[i] = ((const signed char*)block)[i] * scale;
}
"""


def half_precision(element: Element, dtype: str) -> Any:
    (load, store), (load_half, store_half) = element("float32"), element(dtype)

    def encode(values: int, block: int) -> None:
        for i in range(32):
            store_half(block, i, load(values, i))

    def decode(block: int, values: int) -> None:
        for i in range(32):
            store(values, i, load_half(block, i))

    return encode, decode


@codec(32, cuda=_HALF_CUDA.replace("HALF", "bfloat16"))
def bf16(element: Element) -> Any:
    return half_precision(element, "bfloat16")


@codec(32, cuda=_HALF_CUDA.replace("HALF", "float16"))
def fp16(element: Element) -> Any:
    return half_precision(element, "float16")


@codec(60, feedback=True, cuda=_INT8_CUDA)
def int8(element: Element) -> Any:
    """A block is 60 int8 values and a float32 scale, which is NaN if any input is not finite.

    The scale is a power of two, so decoded values encode again without change.
    """
    (load, store), (load_bits, store_bits) = element("float32"), element("int32")
    load_byte, store_byte = element("int8")

    def encode(values: int, block: int) -> None:
        largest: Any = np.int32(0)  # the bits of the largest magnitude
        for i in range(60):
            largest = max(largest, np.int32(load_bits(values, i) & 0x7FFFFFFF))
        exponent: Any = max((largest >> 23) - 6, 1)  # biased; scales the largest into [64, 128)
        finite = largest < 0x7F800000
        store_bits(block, 15, 254 - exponent << 23)  # 1 / scale, to be read back as a float
        inverse, most = load(block, 15), np.float32(127)
        store_bits(block, 15, exponent << 23 if finite else 0x7FC00000)
        for i in range(60):
            rounded = max(min(np.rint(load(values, i) * inverse), most), -most)
            store_byte(block, i, np.int32(rounded if finite else np.float32(0)))

    def decode(block: int, values: int) -> None:
        scale = load(block, 15)
        for i in range(60):
            store(values, i, np.float32(load_byte(block, i)) * scale)

    return encode, decode
