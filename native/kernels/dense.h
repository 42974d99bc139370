// Exact attention over every visible key, a block at a time with a running softmax.
//
// Its two kernels round alike, to the bit. With int8 weights the least difference would grow, layer
// by layer, into another answer, depending on how a prompt happened to be cut into chunks.
#pragma once

#include "kernels/rows.h"

namespace foveal::FOVEAL_TARGET {

// The first token in a position's window. It may be negative.
FOVEAL_INLINE int64_t window_start(const Tile& tile, int position) {
  return tile.rules.window ? tile.first + position + 1 - tile.rules.window : 0;
}

// The keys of a block that some positions may see.
struct KeyList {
  const uint32_t* tokens;
  int count;
  // How many of the first lie before every window. They stay listed, short of a whole vector, so
  // that a key has the same lane in any tile. Their rows may hold anything.
  int hidden;
};

// For the positions from `first` to before `end`. `tokens` has room for a block and kListStep.
inline KeyList list_keys(const Tile& tile, int64_t block, int first, int end, uint32_t* tokens) {
  const int count =
      list_tokens(tile.visible[block], block, tile.first + end - block * kBlock, tokens);
  int hidden = 0;
  while (hidden < count && tokens[hidden] < window_start(tile, first)) ++hidden;
  if (hidden == count) return {tokens, 0, 0};
  const int dropped = hidden / kLanes * kLanes;
  return {tokens + dropped, count - dropped, hidden - dropped};
}

// Scores the listed keys with a lane for each, so that channels are summed in order, as in a panel.
template <class T, int Rows>
void score_in_order(const Tile& tile, const uint32_t* tokens, int count, const float* queries,
                    float* scores, int stride) {
  const int width = tile.index->width;
  const T* block = key_row<T>(*tile.index, tile.head, tokens[0] / kBlock * kBlock);
  for (int i = 0; i < count; i += kLanes) {
    const T* keys[kLanes];
    for (int k = 0; k < kLanes; ++k) {
      keys[k] = block + tokens[smaller(i + k, count - 1)] % kBlock * width;
    }
    F sums[Rows] = {};
    for (int c = 0; c < width; c += kLanes) {
      // The next keys, and these keys' values.
      prefetch(block + (i + kLanes) * width + c * kLanes, kLanes * kLanes * sizeof(T));
      prefetch(block + (i + kBlock) * width + c * kLanes, kLanes * kLanes * sizeof(T));
      F channels[kLanes];
      FOVEAL_UNROLL
      for (int k = 0; k < kLanes; ++k) channels[k] = load(keys[k] + c);
      transpose(channels);
      FOVEAL_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        FOVEAL_UNROLL
        for (int r = 0; r < Rows; ++r) {
          sums[r] = fma(channels[j], splat(queries[r * width + c + j]), sums[r]);
        }
      }
    }
    for (int r = 0; r < Rows; ++r) store(scores + r * stride + i, sums[r]);
  }
}

// For a few queries, where reading the rows is the cost.
inline void dense_rows(const Tile& tile, Range blocks, const Partial& out) {
  const int width = tile.index->width;
  constexpr int kStride = kBlock + kLanes;
  float* weights = out.scratch;
  float* scores = weights + tile.group * kBlock;
  uint32_t listed[kBlock + kListStep] = {};  // A whole vector of them is read.
  clear(out, tile.positions * tile.group, width);
  for (int64_t block = blocks.begin; block < blocks.end; ++block) {
    for (int position = 0; position < tile.positions; ++position) {
      const KeyList keys = list_keys(tile, block, position, position + 1, listed);
      const int count = keys.count, hidden = keys.hidden;
      if (count == 0) continue;
      with_storage(tile.index->storage, [&](auto type) {
        in_groups<4>(tile.group, [&](auto rows, int g) {
          score_in_order<decltype(type), rows.value>(
              tile, keys.tokens, count, tile.queries + (position * tile.group + g) * width,
              scores + g * kStride, kStride);
        });
      });
      for (int g = 0; g < tile.group; ++g) {
        const int row = position * tile.group + g;
        float* own = scores + g * kStride;
        if (tile.rules.softcap) apply_cap(tile.rules.softcap, own, count);
        for (int i = 0; i < hidden; ++i) own[i] = -kInfinity;
        store(own + count, splat(-kInfinity));
        if (out.peaks) raise_peak(tile, keys.tokens, own, count, out.peaks[row]);
        const float top = larger(top_of(own, count), out.max[row]);
        if (top > out.max[row]) {
          const float decay = exp2(out.max[row] - top);
          float* total = out.total + row * width;
          for (int c = 0; c < width; c += kLanes) store(total + c, load(total + c) * decay);
          out.sum[row] *= decay;
          out.max[row] = top;
        }
        const F sums = exponentiate(own, count, top, weights + g * kBlock);
        for (int lane = 0; lane < kLanes; ++lane) out.sum[row] += sums[lane];
      }
      add_exact_values(tile, keys.tokens + hidden, count - hidden, weights + hidden,
                       out.total + position * tile.group * width);
    }
  }
}

constexpr int kPanelRows = kPanelVectors * kLanes;
constexpr int kPanelOutputs = kRegisters / 4;  // Their sums fill most registers.

// The lanes of a panel are query rows, so softmax needs no sum across lanes. Both products take
// this form: out[i] (+)= the sum over j of matrix[i * across + j * along] * panel[j].
template <bool Add>
FOVEAL_INLINE void multiply_panel(const float* matrix, int outputs, int across, int depth,
                                  int along, const float* panel, const F* decay, float* out) {
  for (int i = 0; i < outputs;
       i += kPanelOutputs, matrix += kPanelOutputs * across, out += kPanelOutputs * kPanelRows) {
    F sums[kPanelOutputs][kPanelVectors] = {};
    for (int j = 0; j < depth; ++j) {
      F lanes[kPanelVectors];
      FOVEAL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) lanes[v] = load(panel + j * kPanelRows + v * kLanes);
      FOVEAL_UNROLL
      for (int k = 0; k < kPanelOutputs; ++k) {
        const F x = splat(matrix[k * across + j * along]);
        FOVEAL_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) sums[k][v] = fma(x, lanes[v], sums[k][v]);
      }
    }
    FOVEAL_UNROLL
    for (int k = 0; k < kPanelOutputs; ++k) {
      FOVEAL_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        float* at = out + k * kPanelRows + v * kLanes;
        store(at, Add ? load(at) * decay[v] + sums[k][v] : sums[k][v]);
      }
    }
  }
}

// kPanelRows query rows and their running softmax, transposed.
struct Panel {
  float *queries, *total;  // [width][kPanelRows]
  float *max, *sum;        // [kPanelRows]
};

// Attends `count` keys, given as floats with their token numbers.
inline void attend_panel(const Tile& tile, int first_row, const Panel& panel,
                         const uint32_t* tokens, int count, const float* keys, const float* values,
                         float* scores) {
  const int width = tile.index->width;
  const int64_t last = tile.first + (first_row + kPanelRows - 1) / tile.group;
  while (count > 0 && tokens[count - 1] > last) --count;
  if (count == 0) return;
  multiply_panel<false>(keys, count, width, width, 1, panel.queries, nullptr, scores);
  if (tile.rules.softcap) apply_cap(tile.rules.softcap, scores, count * kPanelRows);
  F decay[kPanelVectors];
  for (int v = 0; v < kPanelVectors; ++v) {
    float* lanes = scores + v * kLanes;
    I positions;
    for (int i = 0; i < kLanes; ++i)
      positions[i] = int(tile.first + (first_row + v * kLanes + i) / tile.group);
    for (int i = count - 1; i >= 0 && int(tokens[i]) > positions[0]; --i) {
      float* at = lanes + i * kPanelRows;
      store(at, choose(positions >= int(tokens[i]), load(at), splat(-kInfinity)));
    }
    if (tile.rules.window) {
      const I starts = positions + int(1 - tile.rules.window);
      for (int i = 0; i < count && int(tokens[i]) < starts[kLanes - 1]; ++i) {
        float* at = lanes + i * kPanelRows;
        store(at, choose(starts <= int(tokens[i]), load(at), splat(-kInfinity)));
      }
    }
    const F before = load(panel.max + v * kLanes);
    F top = before;
    for (int i = 0; i < count; ++i) top = max(load(lanes + i * kPanelRows), top);
    const F shift = choose(top == -kInfinity, F{}, top);
    decay[v] = exp2(before - shift);
    F total = load(panel.sum + v * kLanes) * decay[v];
    for (int first = 0; first < kLanes; ++first) {  // In the order of dense_rows.
      F part = {};
      for (int i = first; i < count; i += kLanes) {
        const F weight = exp2(load(lanes + i * kPanelRows) - shift);
        store(lanes + i * kPanelRows, weight);
        part += weight;
      }
      total += part;
    }
    store(panel.max + v * kLanes, top);
    store(panel.sum + v * kLanes, total);
  }
  multiply_panel<true>(values, width, 1, count, width, scores, decay, panel.total);
}

// For many queries, where arithmetic is the cost.
inline void dense_panels(const Tile& tile, Range blocks, const Partial& out) {
  const Index& index = *tile.index;
  const int width = index.width, rows = tile.positions * tile.group;
  float* keys = out.scratch;
  float* values = keys + kBlock * width;
  float* scores = values + kBlock * width;
  const auto panel_of = [&](int row) {
    float* p = scores + (kBlock + row / kPanelRows * (2 * width + 2)) * kPanelRows;
    return Panel{p, p + width * kPanelRows, p + 2 * width * kPanelRows,
                 p + (2 * width + 1) * kPanelRows};
  };
  for (int row = 0; row < rows || row % kPanelRows; ++row) {
    const Panel panel = panel_of(row);
    const int lane = row % kPanelRows;
    for (int c = 0; c < width; ++c) {
      panel.queries[c * kPanelRows + lane] = row < rows ? tile.queries[row * width + c] : 0;
      panel.total[c * kPanelRows + lane] = 0;
    }
    panel.max[lane] = -kInfinity;
    panel.sum[lane] = 0;
  }

  uint32_t listed[kBlock + kListStep];
  for (int64_t block = blocks.begin; block < blocks.end; ++block) {
    const KeyList list = list_keys(tile, block, 0, tile.positions, listed);
    const uint32_t* tokens = list.tokens;
    const int count = list.count;
    with_storage(index.storage, [&](auto type) {
      for (int i = 0; i < count; ++i) {
        const auto* key = key_row<decltype(type)>(index, tile.head, tokens[i]);
        for (int c = 0; c < width; c += kLanes) {
          store(keys + i * width + c, load(key + c));
          store(values + i * width + c, load(key + kBlock * width + c));
        }
      }
    });
    for (int row = 0; row < rows; row += kPanelRows) {
      attend_panel(tile, row, panel_of(row), tokens, count, keys, values, scores);
    }
  }

  bool finite = true;
  for (int row = 0; row < rows; ++row) {
    const Panel panel = panel_of(row);
    const int lane = row % kPanelRows;
    for (int c = 0; c < width; ++c) {
      const float total = out.total[row * width + c] = panel.total[c * kPanelRows + lane];
      finite &= total * 0 == 0;
    }
    out.max[row] = panel.max[lane];
    out.sum[row] = panel.sum[lane];
  }
  // A NaN or an infinity, times its weight of zero, must not reach the rows that do not see it.
  if (!finite) dense_rows(tile, blocks, out);
}

}  // namespace foveal::FOVEAL_TARGET
