// Runs the kernels for tests/helpers/emulated.py, so that they can be built for a CPU whose Python
// is not at hand. `driver` prints the chosen kernel and the available ones; `driver KERNEL` serves.
//
// A request is the number of its arguments, then each as its size, whether to send it back, and its
// bytes. The first two name the operation and the number of threads. The reply is the bytes asked
// for. Sizes and integers are int64, and other numbers are doubles.
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "attention.h"
#include "experts.h"

namespace {

using namespace foveal;

void receive(void* data, size_t size) {
  if (std::fread(data, 1, size, stdin) != size) std::exit(0);  // The tests are over.
}

int64_t receive_integer() {
  int64_t value;
  receive(&value, sizeof value);
  return value;
}

// Its getters take the arguments in turn. Braces, unlike parentheses, evaluate them in order.
class Request {
 public:
  Request() : arguments_(receive_integer()) {
    for (Argument& argument : arguments_) {
      argument.size = receive_integer();
      argument.wanted = receive_integer();
      argument.data = argument.memory.reserve(argument.size);
      if (argument.size) receive(argument.data, argument.size);
    }
  }

  void reply() const {
    for (const Argument& argument : arguments_) {
      if (argument.wanted && argument.size) std::fwrite(argument.data, 1, argument.size, stdout);
    }
    std::fflush(stdout);
  }

  // Null if it is empty.
  template <class T>
  T* array() {
    return reinterpret_cast<T*>(arguments_.at(next_++).data);
  }

  int integer() { return int(*array<int64_t>()); }
  double real() { return *array<double>(); }

  Tensor tensor() {
    return {array<float>(), integer(), integer(), integer(), integer(), integer()};
  }
  Matrix matrix() {
    return {array<std::byte>(), array<float>(), integer(), integer(), Format(integer())};
  }

  const Index& index() {
    pages_.resize(integer());
    for (uint8_t*& page : pages_) page = array<uint8_t>();
    codes_.resize(integer());
    for (uint8_t*& records : codes_) records = array<uint8_t>();
    return index_ = {pages_.data(), codes_.data(), Storage(integer()), integer(),
                     integer(),     integer(),     integer()};
  }

  Keys keys() { return {index(), integer(), array<bool>()}; }

 private:
  struct Argument {
    Workspace memory;
    std::byte* data;
    int64_t size, wanted;
  };
  std::vector<Argument> arguments_;
  size_t next_ = 0;
  std::vector<uint8_t*> pages_, codes_;
  Index index_;
};

void run(Request& r) {
  const std::string operation = r.array<char>();
  const PoolScope scope(r.integer());
  if (operation == "append") {
    const Index& index = r.index();
    const int length = r.integer();
    const Tensor keys = r.tensor(), values = r.tensor();
    *r.array<int64_t>() = append(index, length, keys, values);
  } else if (operation == "attention") {
    const Keys keys = r.keys();
    const Tensor query = r.tensor(), out = r.tensor();
    const double scale = r.real(), threshold = r.real();
    bool* exact = r.array<bool>();
    const ScoreRules rules{0, float(r.real()), r.array<float>()};
    *r.array<Counts>() =
        attention({{keys, query, float(scale), float(threshold), out, exact, rules}});
  } else if (operation == "search") {
    const Keys keys = r.keys();
    const Tensor query = r.tensor();
    const double min_score = r.real();
    search(keys, query, min_score, r.array<bool>());
  } else if (operation == "pack") {
    const Format format = Format(r.integer());
    const void* rows = r.array<void>();
    const int storage = r.integer(), outputs = r.integer(), inputs = r.integer();
    pack(format, rows, Storage(storage), outputs, inputs, r.array<std::byte>());
  } else if (operation == "repack") {
    const Format format = Format(r.integer());
    const uint8_t* rows = r.array<uint8_t>();
    const int outputs = r.integer(), inputs = r.integer();
    repack(format, rows, outputs, inputs, r.array<std::byte>());
  } else if (operation == "unpack") {
    const Matrix matrix = r.matrix();
    const int64_t* rows = r.array<int64_t>();
    const int count = r.integer();
    unpack(matrix, rows, count, r.array<float>());
  } else if (operation == "linear") {
    const Matrix matrix = r.matrix();
    const float* input = r.array<float>();
    const int count = r.integer();
    linear(matrix, input, count, r.array<float>());
  } else if (operation == "add_experts") {
    Experts experts(r.integer());
    for (Expert& expert : experts) expert = {r.matrix(), r.matrix(), r.matrix()};
    const Activation activation{float(r.real()), float(r.real()), float(r.real()), float(r.real())};
    for (Expert& expert : experts) expert.activation = activation;
    Workspace memory;
    const Inputs inputs({experts[0].gate, experts[0].up}, r.integer(), memory);
    inputs.set_all(r.array<float>());
    const Routes routes{r.array<int64_t>(), r.array<float>(), r.integer()};
    add_experts(experts, inputs, routes, r.array<float>());
  } else {
    throw std::invalid_argument("no operation named " + operation);
  }
}

}  // namespace

int main(int count, char** arguments) {
#ifdef _WIN32
  for (FILE* stream : {stdin, stdout}) _setmode(_fileno(stream), _O_BINARY);
#endif
  if (count == 1) {
    use_best_kernels();
    std::puts(kernels().name);
    for (const std::string& name : available_kernels()) std::puts(name.c_str());
    return 0;
  }
  use_kernels(arguments[1]);
  for (;;) {
    Request request;
    run(request);
    request.reply();
  }
}
