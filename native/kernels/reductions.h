// Sums and maxima across the lanes of many vectors. Each is begun as its vector is ready, and
// finished later with others, so that no loop waits for a long chain of shuffles.
#pragma once

#include "simd/simd.h"

namespace foveal::FOVEAL_TARGET {

// Calls body(Count<n>, first) on groups of four rows, and then on the rest.
template <class Body>
FOVEAL_INLINE void in_fours(int rows, Body body) {
  int first = 0;
  for (; first + 4 <= rows; first += 4) body(Count<4>{}, first);
  if (first < rows) with_count<3>(rows - first, [&](auto n) FOVEAL_LAMBDA { body(n, first); });
}

struct Sum {
  FOVEAL_INLINE F operator()(F a, F b) const { return a + b; }
};

struct Largest {
  FOVEAL_INLINE F operator()(F a, F b) const { return max(a, b); }
};

// Of the two halves of each lane, apart.
struct LargestWords {
  FOVEAL_INLINE F operator()(F a, F b) const { return F(max(Words(a), Words(b))); }
};

// The order in which a vector's lanes are joined does not depend on its number.
template <class Join, int Most>
class Reductions {
 public:
  // Takes up to four vectors, from number `first` on, which is a multiple of four.
  template <class V, int N>
  FOVEAL_INLINE void put(unsigned first, const V (&v)[N]) {
    fours_[first / 4] = reduce_in_fours(F(v[0]), F(v[1 % N]), F(v[2 % N]), F(v[3 % N]), Join{});
  }

  // The results from `first` on. Lanes past the `count` that were put repeat earlier ones.
  FOVEAL_INLINE F get(unsigned first, unsigned count) const {
    F parts[kLanes / 4];
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes / 4; ++i) parts[i] = fours_[smaller(first / 4 + i, (count - 1) / 4)];
    return join_fours(parts, Join{});
  }

 private:
  F fours_[Most / 4];
};

}  // namespace foveal::FOVEAL_TARGET
