// bcryptprimitives.dll, which wheels written in Rust load and Wine 8 lacks.
#include <cstddef>

extern "C" unsigned char SystemFunction036(void* out, unsigned long bytes);  // RtlGenRandom

extern "C" __declspec(dllexport) int ProcessPrng(void* out, size_t bytes) {
  return SystemFunction036(out, bytes);
}
