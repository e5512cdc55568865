"""CUDA source of the reduction and codec kernels, which give the same bits as `bpcm/kernels/`.

That package explains the arguments and the arithmetic. Each kernel is named `reduce`, and is
launched by `commands.py`. The source includes no header, so NVRTC alone can build it.
"""

from bpcm.errors import DeviceError
from bpcm.kernels.dtypes import COMPLEX_PARTS

THREADS = 256
#: The bytes of one vectorised load.
WIDE = 16
#: Fusing a multiply and an add would round differently from the host.
OPTIONS = ("--fmad=false", "--std=c++17")

# Each dtype defines `Stored` (in memory), `Value` (computed with), and conversions between them.
# As on the CPU, `store` replaces every NaN by one canonical NaN.
_FLOAT = """
typedef {real} Stored;
typedef {real} Value;
__device__ inline Value load(Stored x) {{ return x; }}
__device__ inline Stored store(Value x) {{ return x == x ? x : {nan}; }}
"""
_INTEGER = """
typedef {stored} Stored;
typedef {stored} Value;
typedef unsigned long long Wrapping;  // signed overflow is undefined
__device__ inline Value load(Stored x) {{ return {loaded}; }}
__device__ inline Stored store(Value x) {{ return x; }}
"""
_C_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_ELEMENTS = {
    "float32": _FLOAT.format(real="float", nan="__int_as_float(0x7FC00000)"),
    "float64": _FLOAT.format(real="double", nan="__longlong_as_double(0x7FF8000000000000LL)"),
    "bfloat16": """
typedef unsigned short Stored;
typedef float Value;
__device__ inline Value load(Stored x) { return __int_as_float((unsigned)x << 16); }
__device__ inline Stored store(Value x) {
  unsigned bits = __float_as_int(x);
  return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;
}
""",
    "float16": """
typedef unsigned short Stored;
typedef float Value;
#ifdef __CUDA_ARCH__
__device__ inline float widen(Stored x) {
  float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;
}
__device__ inline Stored narrow(float x) {
  Stored y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
#endif
__device__ inline Value load(Stored x) { return widen(x); }
__device__ inline Stored store(Value x) { return x == x ? narrow(x) : 0x7E00; }
""",
    "bool": _INTEGER.format(stored="unsigned char", loaded="x != 0"),
    **{
        f"{prefix}int{bits}": _INTEGER.format(stored=f"{sign} {name}", loaded="x")
        for prefix, sign in (("", "signed"), ("u", "unsigned"))
        for bits, name in _C_INTEGERS.items()
    },
}

_FLOAT_OPS = {
    "sum": "a + b",
    "prod": "a * b",
    "min": "a < b ? a : b < a ? b : a != b ? a + b : 1 / a < 0 ? a : b",  # -0 is less than 0
    "max": "a > b ? a : b > a ? b : a != b ? a + b : 1 / a < 0 ? b : a",
    "avg": "s.divisor == 1 ? a * s.a + b * s.b : (a * s.a + b * s.b) / s.divisor",
}
_INTEGER_OPS = {
    "sum": "(Wrapping)a + (Wrapping)b",
    "prod": "(Wrapping)a * (Wrapping)b",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "band": "a & b",
    "bor": "a | b",
    "bxor": "a ^ b",
    "avg": "(Value)((Wrapping)a + (Wrapping)b) / s.integer_divisor",
}
_BOOL_OPS = _INTEGER_OPS | {"sum": "a | b"}

_REAL_ELEMENT = """
typedef Stored Element;
__device__ inline Element combine(Element x, Element y, const Scales& s) {{
  Value a = load(x), b = load(y);
  return store({expression});
}}
"""
_COMPLEX_PRODUCT = """
struct Element { Stored re, im; };
__device__ inline Element combine(Element x, Element y, const Scales&) {
  Value a = load(x.re), b = load(x.im), c = load(y.re), d = load(y.im);
  return {store(a * c - b * d), store(a * d + b * c)};
}
"""
_SCALES = """
// For "avg": the factors of the operands, and the last step's float and integer divisors (else 1).
struct Scales { Value a, b, divisor; int integer_divisor; };
__device__ inline int next_power_of_two(int n) { int p = 1; while (p < n) p *= 2; return p; }
"""
_LOOP = f"""
constexpr int PER_LOAD = {WIDE} / sizeof(Element);
struct alignas({WIDE}) Wide {{ Element item[PER_LOAD]; }};

extern "C" __global__ void __launch_bounds__({THREADS})
reduce(Element* out, const Element* left, const Element* right,
       long long nbytes, long long ours, long long theirs, long long ranks) {{
  double scale = next_power_of_two(ours + theirs);
  bool last = ours + theirs == ranks;
  Scales s = {{(Value)(next_power_of_two(ours) / scale), (Value)(next_power_of_two(theirs) / scale),
              (Value)(last ? ranks / scale : 1), last ? (int)ranks : 1}};
  long long first = (long long)blockIdx.x * {THREADS} + threadIdx.x;
  long long stride = (long long)gridDim.x * {THREADS};
  bool aligned = ((long long)out | (long long)left | (long long)right) % {WIDE} == 0;
  long long wides = aligned ? nbytes / {WIDE} : 0;
  for (long long i = first; i < wides; i += stride) {{
    Wide x = ((const Wide*)left)[i], y = ((const Wide*)right)[i];
#pragma unroll
    for (int k = 0; k < PER_LOAD; k++) x.item[k] = combine(x.item[k], y.item[k], s);
    ((Wide*)out)[i] = x;
  }}
  for (long long i = wides * PER_LOAD + first; i < nbytes / (long long)sizeof(Element); i += stride)
    out[i] = combine(left[i], right[i], s);
}}
"""
_CODING = """
constexpr int TILE = 32, WORDS = 16;
__device__ inline void code_block(float* out, float* residual, const float* source, long long count,
                                  long long index, unsigned char* block, int kind) {
  float exact[VALUES], decoded[VALUES];
  long long start = index * VALUES;
  for (int i = 0; kind != DECODE && i < VALUES; i++) {
    exact[i] = start + i < count ? source[start + i] : 0;
    if (residual && start + i < count) exact[i] += residual[start + i];
  }
  if (kind != DECODE) encode(exact, block);
  if (kind != ENCODE || residual) decode(block, decoded);
  for (int i = 0; i < VALUES; i++) {
    if (start + i >= count) continue;
    if (kind != DECODE && residual) {
      float error = exact[i] - decoded[i];
      residual[start + i] = error - error == 0 ? error : 0;  // 0 for an infinity or a NaN
    }
    if (kind != ENCODE) out[start + i] = float32::store(decoded[i]);
  }
}

// Encoded blocks may be in host memory, so a tile of them is moved with coalesced accesses.
extern "C" __global__ void __launch_bounds__(THREADS)
reduce(float* out, float* residual, const float* source, long long nbytes) {
  __shared__ int tile[TILE * WORDS];
  long long count = nbytes / 4, blocks = (count + VALUES - 1) / VALUES;
  for (long long first = blockIdx.x * TILE; first < blocks; first += gridDim.x * TILE) {
    int here = blocks - first < TILE ? blocks - first : TILE;
    for (int i = threadIdx.x; KIND == DECODE && i < here * WORDS; i += THREADS)
      tile[i] = ((const int*)source)[first * WORDS + i];
    __syncthreads();
    for (int i = threadIdx.x; i < here; i += THREADS)
      code_block(out, residual, source, count, first + i, (unsigned char*)(tile + i * WORDS), KIND);
    __syncthreads();
    for (int i = threadIdx.x; KIND == ENCODE && i < here * WORDS; i += THREADS)
      ((int*)out)[first * WORDS + i] = tile[i];
    __syncthreads();
  }
}
"""


def codec_source(functions: str, values: int, kind: str) -> str:
    """`functions` defines `encode` and `decode` for one block. `kind` names one of the kernels."""
    elements = (f"namespace {n} {{{_ELEMENTS[n]}}}\n" for n in ("float32", "bfloat16", "float16"))
    numbers = f"KIND = {kind.upper()}, VALUES = {values}, THREADS = {THREADS}"
    return f"{''.join(elements)}enum {{ ENCODE, DECODE, ROUND, {numbers} }};\n{functions}{_CODING}"


def source(dtype: str, op: str) -> str:
    """Returns the source of a reduction kernel, with the same parameters as the CPU's."""
    real = COMPLEX_PARTS.get(dtype, dtype)
    ops = _BOOL_OPS if real == "bool" else _INTEGER_OPS if "int" in real else _FLOAT_OPS
    element = _REAL_ELEMENT.format(expression=ops[op])
    if real != dtype and op == "prod":
        element = _COMPLEX_PRODUCT
    return _ELEMENTS[real] + _SCALES + element + _LOOP


def build(source: str, architecture: int) -> bytes:
    """Returns a cubin. CuPy's RawKernel is not used, as it flushes denormals, unlike the CPU."""
    try:
        from cupy.cuda import nvrtc

        program = nvrtc.createProgram(source, "reduce.cu", (), ())
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            "reducing on a GPU needs CuPy and CUDA's NVRTC: install BPCM with its cu12 or cu13 "
            f"extra, whichever matches torch's CUDA ({error})"
        ) from error
    try:
        nvrtc.compileProgram(program, (*OPTIONS, f"-arch=sm_{architecture}"))
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise DeviceError(f"NVRTC failed: {error}\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)
