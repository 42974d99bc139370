// Vectors of kLanes floats or integers. Kernels are written once over this header and compiled for
// each instruction set, each in the namespace FOVEAL_TARGET. They use no standard-library
// templates, whose instances the linker would share between instruction sets.
//
// A target's header supplies:
//   kRegisters         how many vectors its registers hold
//   fma, max, min      max and min give their second argument if either is NaN
//   round_to_int       to nearest, for magnitudes below 2^22
//   lane_bits          a comparison's result as one bit a lane
//   load, store        of the narrow types
//   store_int8         a Run of lanes that fit in int8
//   reduce4, largest   reductions across lanes: of four vectors at once, and of one
//   reduce_in_fours    reduce4 within every four lanes
//   join_fours         four i of the result joins the fours of vector i
//   transpose          of kLanes vectors
//   sqrt               of four lanes, and of a whole vector
//   load_bytes         bytes, one in each lane
//   load_byte_pairs    bytes, as two 16-bit numbers in each lane
//   narrow             two vectors' lanes at half the size: the low 16 bits of each, or Words
//                      below 128 as bytes
//   high_product       of Words: a * b / 2^16, rounded down
//   rounded_product    of Words below 2^15: a * b / 2^15, to nearest
//   excess             of Words: a - b, or 0 if that is negative
//   shift_down         Words below 2^15, each by its own count below 32
//   nonzero_bits       one bit for each of the Words
//   look_up            replaces each byte, which is below 16, by its entry in a table
//
// and what pair_sums.h or dot_sums.h asks for. Either makes these, with the same integer results:
//   Quad, load_quad    the i-th four of a run of signed bytes, for every lane. Runs are multiples
//                      of 16 bytes.
//   NibbleSums         products of four bytes up to 15 with a Quad in each lane. The first two's
//                      total must fit in int16, and so must the last two's.
//   HalfSums           the sums of a WeightGroup's two halves with an InputGroup in kOrder. `add`
//                      takes kSteps steps of levels, after `arrange`, which serves any number of
//                      inputs. It fills kSteps registers.
//   LevelSums<Wide>    the sum of (level - centre) * input over some steps of a BlockInput, which
//                      `Input` readies. Levels pass through `operand`, and are below 128 unless
//                      Wide. `start` takes the centre, and `holds` says how far from it levels may
//                      lie. It fills kVectors registers.
#pragma once

#include <cstdint>

#include "kernels.h"

#define FOVEAL_INLINE inline __attribute__((always_inline))
#define FOVEAL_LAMBDA __attribute__((always_inline))
#define FOVEAL_ROLLED _Pragma("GCC unroll 1")
#ifdef FOVEAL_QUICK_BUILD
#define FOVEAL_UNROLL  // The same accesses, and minutes less to compile.
#else
#define FOVEAL_UNROLL _Pragma("GCC unroll 16")
#endif

namespace foveal::FOVEAL_TARGET {

#if defined(FOVEAL_SIMD_AVX512) || defined(FOVEAL_SIMD_AVX512VNNI)
constexpr int kLanes = 16;
#elif defined(FOVEAL_SIMD_NEON)
constexpr int kLanes = 4;
#else
constexpr int kLanes = 8;
#endif

using F = float __attribute__((vector_size(4 * kLanes)));
using I = int32_t __attribute__((vector_size(4 * kLanes)));
using U = uint32_t __attribute__((vector_size(4 * kLanes)));
using F4 = float __attribute__((vector_size(16)));
using Words = uint16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

// Sixteen lanes, which is what rows are padded to.
constexpr int kRunVectors = kWidthUnit / kLanes;
using Run = I[kRunVectors];

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

constexpr float kInfinity = __builtin_inff();

template <class T>
FOVEAL_INLINE T read(const void* p) {
  T value;
  __builtin_memcpy(&value, p, sizeof value);
  return value;
}

template <class T>
FOVEAL_INLINE void write(void* p, T value) {
  __builtin_memcpy(p, &value, sizeof value);
}

}  // namespace foveal::FOVEAL_TARGET

#if defined(FOVEAL_SIMD_AMX)
#include "simd/amx.h"
#elif defined(FOVEAL_SIMD_I8MM)
#include "simd/i8mm.h"
#elif defined(FOVEAL_SIMD_AVX512VNNI)
#include "simd/avx512vnni.h"
#elif defined(FOVEAL_SIMD_AVX512)
#include "simd/avx512.h"
#elif defined(FOVEAL_SIMD_AVXVNNI)
#include "simd/avxvnni.h"
#elif defined(FOVEAL_SIMD_AVX2)
#include "simd/avx2.h"
#elif defined(FOVEAL_SIMD_NEON)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

#if defined(FOVEAL_SIMD_AVX512VNNI) || defined(FOVEAL_SIMD_AVXVNNI) || defined(FOVEAL_SIMD_NEON)
#define FOVEAL_DOT_PRODUCT
#include "simd/dot_sums.h"
#else
#include "simd/pair_sums.h"
#endif

namespace foveal::FOVEAL_TARGET {

// Unaligned, and typed so that the compiler knows a store changes only floats. In a `using`, clang
// would ignore the alignment.
typedef float UnalignedF __attribute__((vector_size(sizeof(F)), aligned(4)));

FOVEAL_INLINE F load(const float* p) { return *reinterpret_cast<const UnalignedF*>(p); }
FOVEAL_INLINE void store(float* p, F a) { *reinterpret_cast<UnalignedF*>(p) = a; }

FOVEAL_INLINE F splat(float x) { return x - F{}; }
FOVEAL_INLINE F abs(F a) { return F(I(a) & 0x7FFFFFFF); }
FOVEAL_INLINE F to_float(I a) { return __builtin_convertvector(a, F); }
FOVEAL_INLINE F load(const uint8_t* p) { return to_float(load_bytes(p)); }
FOVEAL_INLINE F choose(I mask, F yes, F no) { return F((mask & I(yes)) | (~mask & I(no))); }

// Reads only `count` numbers, and fills the other lanes with zeros.
template <class T>
FOVEAL_INLINE F load_first(const T* p, int count) {
  T padded[kLanes] = {};
  __builtin_memcpy(padded, p, count * sizeof(T));
  return load(padded);
}

// Loads the numbers from `start` on, with zeros past the `count` that the row has.
template <class T, int Vectors>
FOVEAL_INLINE void load_padded(const T* row, int start, int count, F (&x)[Vectors]) {
  T padded[Vectors * kLanes];
  row += start;
  if (start + Vectors * kLanes > count) {
    __builtin_memset(padded, 0, sizeof padded);
    __builtin_memcpy(padded, row, (count - start) * sizeof(T));
    row = padded;
  }
  FOVEAL_UNROLL
  for (int v = 0; v < Vectors; ++v) x[v] = load(row + v * kLanes);
}

// Lane i takes lane i ^ Distance.
template <int Distance>
FOVEAL_INLINE F swap_lanes(F a) {
  F swapped;
  FOVEAL_UNROLL
  for (int i = 0; i < kLanes; ++i) swapped[i] = a[i ^ Distance];
  return swapped;
}

// Rounds a Run's worth of vectors to int8, and returns the sum of each lane's levels.
FOVEAL_INLINE U round_run(const F* x, F inverse, int8_t* levels) {
  U total = {};
  Run run;
  FOVEAL_UNROLL
  for (int i = 0; i < kRunVectors; ++i) {
    run[i] = round_to_int(x[i] * inverse);
    total += U(run[i]);
  }
  store_int8(levels, run);
  return total;
}

// For vectors of any width. kLarger gives its second argument if either is NaN.
constexpr auto kAdd = [](auto a, auto b) FOVEAL_LAMBDA { return a + b; };
constexpr auto kLarger = [](auto a, auto b) FOVEAL_LAMBDA { return a > b ? a : b; };

// An operation that compares Words. In a vector wider than the CPU's, GCC would take them singly.
template <class Op>
FOVEAL_INLINE Words compare_words(Words a, Words b, Op op) {
#ifdef FOVEAL_SIMD_PORTABLE
  Halves x[2], y[2];
  write(x, a), write(y, b);
  const Halves results[] = {op(x[0], y[0]), op(x[1], y[1])};
  return read<Words>(results);
#else
  return op(a, b);
#endif
}

FOVEAL_INLINE Words max(Words a, Words b) { return compare_words(a, b, kLarger); }

FOVEAL_INLINE Words min(Words a, Words b) {
  return compare_words(a, b, [](auto x, auto y) FOVEAL_LAMBDA { return x < y ? x : y; });
}

// `a` where `test` is zero, or with IfZero false where it is not, and zero elsewhere.
template <bool IfZero>
FOVEAL_INLINE Words keep(Words a, Words test) {
  return compare_words(a, test, [](auto x, auto t) FOVEAL_LAMBDA {
    return (IfZero ? t == 0 : t != 0) ? x : decltype(x){};
  });
}

// Lane i of the result reduces vector i, for up to four.
template <int N, class Join>
FOVEAL_INLINE F4 reduce_each(const F (&v)[N], Join join) {
  return reduce4(v[0], v[1 % N], v[2 % N], v[3 % N], join);
}

template <int N>
FOVEAL_INLINE F4 sum_each(const F (&v)[N]) {
  return reduce_each(v, kAdd);
}

template <int N>
FOVEAL_INLINE F4 largest_each(const F (&v)[N]) {
  return reduce_each(v, kLarger);
}

FOVEAL_INLINE float sum(F a) { return sum_each<1>({a})[0]; }

FOVEAL_INLINE void store(BFloat16* p, F a) {
  const U nearest = U(a) + 0x7FFF + (U(a) >> 16 & 1);
  const U kept = U(choose(a == a, F(nearest), splat(__builtin_nanf(""))));
  write(p, __builtin_convertvector(kept >> 16, Halves));
}

template <class T>
FOVEAL_INLINE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FOVEAL_INLINE constexpr T larger(T a, T b) {
  return a > b ? a : b;
}

FOVEAL_INLINE void prefetch(const void* p, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(static_cast<const char*>(p) + i);
}

// 2^x for x <= 0, to float precision. Far below zero it gives 0; NaN stays NaN.
FOVEAL_INLINE F exp2(F x) {
  const F clamped = max(splat(-127.f), x);
  const I whole = round_to_int(clamped);
  const F f = clamped - to_float(whole);
  F series = splat(1.5403530e-4f);  // Taylor's, in ln(2) * f.
  series = fma(series, f, splat(1.3333558e-3f));
  series = fma(series, f, splat(9.6181291e-3f));
  series = fma(series, f, splat(5.5504109e-2f));
  series = fma(series, f, splat(2.4022651e-1f));
  series = fma(series, f, splat(6.9314718e-1f));
  series = fma(series, f, splat(1.f));
  return series * F((U(whole) + 127) << 23);
}

FOVEAL_INLINE float exp2(float x) { return exp2(splat(x))[0]; }

// rough_exp2 lies between 0.96 and this many times the truth.
constexpr float kRoughExcess = 1.03f;

// 2^x for x <= 0 in three instructions: a float's bits are nearly its logarithm (Schraudolph,
// 1999). It serves estimated scores, whose own error is several times larger.
FOVEAL_INLINE F rough_exp2(F x) {
  const F bits = fma(x, splat(0x1p23f), splat((127.f - 0.0573f) * 0x1p23f));
  return F(__builtin_convertvector(max(bits, F{}), I));
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(Count<n>), for n from 1 to Most.
template <int Most, class Body>
FOVEAL_INLINE void with_count(int n, Body body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_count<Most - 1>(n, body);
  }
  body(Count<Most>{});
}

// Calls body(Count<n>, first) on near-equal groups of at most Most rows, so that a kernel can keep
// a group's sums in registers.
template <int Most, class Body>
FOVEAL_INLINE void in_groups(int rows, Body body) {
  for (int first = 0, groups = (rows + Most - 1) / Most; groups > 0; --groups) {
    const int size = groups == 1 ? rows - first : (rows - first + groups - 1) / groups;
    with_count<Most>(size, [&](auto count) FOVEAL_LAMBDA { body(count, first); });
    first += size;
  }
}

// Calls body with a value of the storage type.
template <class Body>
FOVEAL_INLINE auto with_storage(Storage storage, Body body) {
  if (storage == Storage::kFloat16) return body(Float16{});
  if (storage == Storage::kBFloat16) return body(BFloat16{});
  return body(float{});
}

// Calls body with a pointer to the weights of a matrix of floats, in their own type.
template <class Body>
FOVEAL_INLINE void with_floats(const Matrix& matrix, Body body) {
  if (matrix.format == Format::kFloat16) return body(reinterpret_cast<const Float16*>(matrix.data));
  if (matrix.format == Format::kFloat32) return body(reinterpret_cast<const float*>(matrix.data));
  return body(reinterpret_cast<const BFloat16*>(matrix.data));
}

}  // namespace foveal::FOVEAL_TARGET
