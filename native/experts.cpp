#include "experts.h"

#include <numeric>

namespace foveal {
namespace {

// The routes, sorted so that each expert's weights are read once for all its inputs.
struct Queues {
  struct Queue {
    const Expert* expert;
    int64_t begin, size;
  };
  std::vector<Queue> busy;
  std::vector<int64_t> routes;
  std::vector<const std::byte*> inputs;

  Queues(const Experts& experts, const Inputs& all, const Routes& chosen)
      : routes(all.size() * chosen.top_k), inputs(routes.size()) {
    std::vector<int64_t> next(experts.size() + 1);
    for (size_t route = 0; route < routes.size(); ++route) ++next[chosen.experts[route] + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (size_t e = 0; e < experts.size(); ++e) {
      if (next[e + 1] > next[e]) busy.push_back({&experts[e], next[e], next[e + 1] - next[e]});
    }
    for (size_t route = 0; route < routes.size(); ++route) {
      const int64_t slot = next[chosen.experts[route]]++;
      routes[slot] = route;
      inputs[slot] = all.rows()[route / chosen.top_k];
    }
  }
};

}  // namespace

void add_experts(const Experts& experts, const Inputs& inputs, const Routes& routes, float* out) {
  const Kernels& kernel = kernels();
  const Queues queues(experts, inputs, routes);
  const int inner = experts[0].gate.outputs, outputs = experts[0].down.outputs;
  static thread_local Workspace memory;
  const Inputs hidden(experts[0].down, queues.routes.size(), memory);

  static_assert(kStrip == kGroup, "a strip of hidden units is rounded as one group");
  for_each_run(
      int(queues.busy.size()), [&](int) { return strips_for(inner); },
      [&](int q, Range strips) {
        const Queues::Queue& queue = queues.busy[q];
        alignas(64) float gate[kTileInputs * kStrip], up[kTileInputs * kStrip];
        for_each_tile(strips, queue.size, [&](int strip, int64_t first, int size) {
          const int64_t slot = queue.begin + first;
          kernel.multiply(queue.expert->gate, strip, &queues.inputs[slot], size, gate);
          kernel.multiply(queue.expert->up, strip, &queues.inputs[slot], size, up);
          kernel.apply_gate(gate, up, size * kStrip);
          const int units = std::min(inner - strip * kStrip, kStrip);
          for (int i = 0; i < size; ++i) hidden.set(slot + i, up + i * kStrip, units, strip);
        });
      });

  // A thread owns its outputs for all experts, so the sums need no lock and keep one order.
  for_each_run(
      1, [&](int) { return strips_for(outputs); },
      [&](int, Range strips) {
        for (const Queues::Queue& queue : queues.busy) {
          multiply(queue.expert->down, strips, hidden.rows() + queue.begin, queue.size,
                   [&](int64_t i, int output, const float* results, int size) {
                     const int64_t route = queues.routes[queue.begin + i];
                     const float weight = routes.weights[route];
                     float* total = out + route / routes.top_k * outputs + output;
                     for (int k = 0; k < size; ++k) total[k] += weight * results[k];
                   });
        }
      });
}

}  // namespace foveal
