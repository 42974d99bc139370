// The integer sums of simd.h, for a target that multiplies bytes two at a time. It supplies:
//   PairSums   products of four unsigned bytes with four signed ones in each lane, as two 16-bit
//              sums that wrap: of the first two and of the last two. No pair of products may leave
//              int16. `total` joins the sums, each times a factor.
#pragma once

namespace foveal::FOVEAL_TARGET {

using Quad = I;

FOVEAL_INLINE Quad load_quad(const int8_t* p, int i) { return I{} + read<int32_t>(p + 4 * i); }

using NibbleSums = PairSums;

struct HalfSums {
  static constexpr InputOrder kOrder = InputOrder::kChannels;
  static constexpr int kSteps = 1;

  PairSums sums;

  static FOVEAL_INLINE void arrange(I (&)[kSteps]) {}

  FOVEAL_INLINE void start(const InputGroup& x) { sums.start(I{} + read<int32_t>(x.offsets)); }

  FOVEAL_INLINE void add(const I (&levels)[kSteps], const InputGroup& x, int step) {
    sums.add(levels[0], load_quad(x.levels, step));
  }

  FOVEAL_INLINE I total(const InputGroup&, I factors) const { return sums.total(factors); }
};

}  // namespace foveal::FOVEAL_TARGET
