// Times llama.cpp through its C API, or with -DIK, ik_llama.cpp. peers.py gives the commands.
//
// Usage: llama_cpp_driver FILE.gguf TOKENS THREADS [SETTING=VALUE...]

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <iterator>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "llama.h"

namespace {

using Settings = std::map<std::string, std::string>;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Settings settings_from(char** words) {
  Settings settings = {
      {"flash", "1"}, {"keys", "f16"}, {"values", "f16"}, {"batch", "512"}, {"repack", "1"},
#ifdef IK
      {"merge", "0"},  // Joins the matrices that share an input.
#endif
  };
  for (; *words; ++words) {
    const std::string word = *words, name = word.substr(0, word.find('='));
    if (name == word || !settings.count(name)) throw std::runtime_error("no setting " + word);
    settings[name] = word.substr(name.size() + 1);
  }
  return settings;
}

class Peer {
 public:
  Peer(const char* file, int tokens, int threads, const Settings& settings) {
    const std::map<std::string, ggml_type> types = {
        {"f16", GGML_TYPE_F16}, {"bf16", GGML_TYPE_BF16}, {"q8_0", GGML_TYPE_Q8_0}};
    const auto number = [&](const char* name) { return std::stoi(settings.at(name)); };
    llama_model_params loading = llama_model_default_params();
    llama_context_params running = llama_context_default_params();
    running.n_ctx = tokens;
    running.n_ubatch = number("batch");
    running.n_batch = batch_ = std::max(running.n_batch, running.n_ubatch);
    running.n_threads = running.n_threads_batch = threads;
    running.type_k = types.at(settings.at("keys"));
    running.type_v = types.at(settings.at("values"));
    // The weights are read and not mapped, so that they can lie on huge pages.
#ifdef IK
    loading.use_mmap = false;
    loading.repack_tensors = number("repack");
    loading.merge_qkv = loading.merge_up_gate_exps = number("merge");
    loading.flash_attn = running.flash_attn = number("flash");
#else
    loading.load_mode = LLAMA_LOAD_MODE_NONE;
    loading.use_extra_bufts = number("repack");
    running.flash_attn_type = static_cast<llama_flash_attn_type>(number("flash"));
#endif
    llama_backend_init();
    llama_model* model = llama_model_load_from_file(file, loading);
    context_ = model ? llama_init_from_model(model, running) : nullptr;
    if (!context_) throw std::runtime_error("cannot load the model with these settings");
#ifdef IK
    vocabulary_ = llama_n_vocab(model);
#else
    vocabulary_ = llama_vocab_n_tokens(llama_model_get_vocab(model));
#endif
  }

  // Appends tokens to the cache, and returns the likeliest next one.
  llama_token feed(llama_token* tokens, int count) {
    for (int done = 0; done < count; done += batch_) {
      const int size = std::min(batch_, count - done);
#ifdef IK
      const llama_batch batch = llama_batch_get_one(tokens + done, size, length_, 0);
#else
      const llama_batch batch = llama_batch_get_one(tokens + done, size);
#endif
      if (llama_decode(context_, batch)) throw std::runtime_error("llama_decode failed");
      length_ += size;
    }
    const float* logits = llama_get_logits_ith(context_, -1);
    return std::max_element(logits, logits + vocabulary_) - logits;
  }

  void truncate(int length) {
    if (length == length_) return;
#ifdef IK
    const bool is_done = llama_kv_cache_seq_rm(context_, 0, length, -1);
#else
    const bool is_done = llama_memory_seq_rm(llama_get_memory(context_), 0, length, -1);
#endif
    if (!is_done) throw std::runtime_error("this model's cache cannot be truncated");
    length_ = length;
  }

 private:
  llama_context* context_;
  int batch_, vocabulary_, length_ = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) return 2;
  FILE* answers = fdopen(dup(STDOUT_FILENO), "w");
  dup2(STDERR_FILENO, STDOUT_FILENO);  // The libraries print there too.
  Peer peer(argv[1], std::stoi(argv[2]), std::stoi(argv[3]), settings_from(argv + 4));

  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::string command;
    int kept;
    words >> command >> kept;
    std::vector<llama_token> given(std::istream_iterator<llama_token>(words), {}), made;
    peer.truncate(kept);
    double seconds;
    if (command == "prefill") {
      const double start = now();
      made.push_back(peer.feed(given.data(), given.size()));
      seconds = now() - start;
    } else {
      const int count = given.at(1);
      made.push_back(peer.feed(given.data(), 1));  // Untimed, as it is for Foveal.
      const double start = now();
      for (int n = 1; n < count; ++n) made.push_back(peer.feed(&made.back(), 1));
      seconds = (now() - start) / (count - 1);
    }
    std::fprintf(answers, "%g", seconds);
    for (llama_token token : made) std::fprintf(answers, " %d", token);
    std::fprintf(answers, "\n");
    std::fflush(answers);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << std::endl;
  return 1;
}
