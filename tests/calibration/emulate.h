// Runs a CUDA kernel on CPU threads, one block at a time, so that its logic can be tested with no
// GPU. emulation.py puts this file in front of the kernel's source.
#include <algorithm>
#include <atomic>
#include <barrier>
#include <bit>
#include <cmath>
#include <deque>
#include <thread>
#include <utility>
#include <vector>
using std::max, std::min;
#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __align__(bytes) alignas(bytes)
#define __shared__ static
#define DYNAMIC_SHARED(Type, name) alignas(16) static Type name[1 << 16]
#define __popc std::popcount<unsigned>
#define __uint_as_float std::bit_cast<float, unsigned>
#define __expf std::exp
#define __ldcs(at) (*(at))
#define __ldcg(at) (*(at))
#define __stcg(at, value) (*(at) = (value))
#define __threadfence()
struct uint4 { unsigned x, y, z, w; };
struct float2 { float x, y; };
struct Index { unsigned x, y; };
static thread_local Index threadIdx;
static Index blockIdx, blockDim, gridDim;
static std::deque<std::barrier<>> barriers;  // the block's, then each warp's

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
static void __syncthreads() { barriers[0].arrive_and_wait(); }
template <class T> T atomicAdd(T* at, T value) { return std::atomic_ref(*at).fetch_add(value); }
template <class T> void atomicMax(T* at, T value) {
  for (T old = *at; old < value && !std::atomic_ref(*at).compare_exchange_weak(old, value);) {}
}
inline unsigned atomicInc(unsigned* at, unsigned last) { return std::exchange(*at, *at >= last ? 0 : *at + 1); }
template <class T> static T from_lane(T value, unsigned lane) {
  static T lanes[1024];
  auto& warp = barriers[1 + threadIdx.x / 32];
  lanes[threadIdx.x] = value;
  warp.arrive_and_wait();
  if (lane < 32) value = lanes[threadIdx.x / 32 * 32 + lane];
  warp.arrive_and_wait();
  return value;
}
template <class T> static T __shfl_down_sync(unsigned, T value, int step) { return from_lane(value, threadIdx.x % 32 + step); }
template <class T> static T __shfl_xor_sync(unsigned, T value, int step) { return from_lane(value, threadIdx.x % 32 ^ step); }
static unsigned __ballot_sync(unsigned, bool vote) {
  unsigned votes = unsigned(vote) << threadIdx.x % 32;
  for (int step = 16; step; step /= 2) votes |= __shfl_xor_sync(0, votes, step);
  return votes;
}

// As nvrtc.Kernel: every argument is 8 bytes wide, and there are at most 12.
extern "C" void launch(void (*kernel)(...), unsigned x, unsigned y, unsigned threads, long long* a) {
  gridDim = {x, y}, blockDim = {threads, 1};
  for (unsigned block = 0; block < x * y; block++) {
    blockIdx = {block % x, block / x};
    barriers.clear();
    for (unsigned i = 0; i <= threads / 32; i++) barriers.emplace_back(i ? 32 : threads);
    std::vector<std::jthread> pool;
    for (unsigned i = 0; i < threads; i++)
      pool.emplace_back([=] {
        threadIdx = {i, 0};
        kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11]);
      });
  }
}
