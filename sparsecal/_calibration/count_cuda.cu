// Adds the magnitudes of x [rows, in_features] to a table [layers, BINS + 2], in one read of x.
// bins.py describes the table. The caller defines BITS (16 or 32), SHIFT and INFINITY_BITS.
//
// Activations crowd into a few hundred bins, and global atomics on one address queue up. So each
// block counts the bins from `low` to `low + span` in shared memory, and each thread counts its
// zeros in a register. Only the rare values outside that range go straight to the table.
typedef unsigned long long Count;
#if BITS == 16
typedef unsigned short Element;
#else
typedef unsigned Element;
#endif
constexpr unsigned MAGNITUDE = (1u << (BITS - 1)) - 1, BINS = (MAGNITUDE >> SHIFT) + 1;
constexpr int PER_VECTOR = 128 / BITS;

// The tests define this macro themselves, to run the kernel on CPU threads.
#ifndef DYNAMIC_SHARED
#define DYNAMIC_SHARED(Type, name) extern __shared__ Type name[]
#endif
DYNAMIC_SHARED(unsigned, shared_counts);

// The state of one thread's counting. `table` points to the row that it is counting for.
struct Counter {
  unsigned low, span, zeros, peak;
  Count* table;

  // Counts one value, which lies in the low BITS bits. For a bin below `low`, the unsigned
  // difference wraps around, so one comparison checks both ends of the range.
  __device__ void add(unsigned bits) {
    bits &= MAGNITUDE;
    unsigned bin = bits >> SHIFT;
    if (bits < INFINITY_BITS) peak = max(peak, bits);
    if (bits == 0) zeros++;
    else if (bin - low < span) atomicAdd(shared_counts + (bin - low), 1u);
    else atomicAdd(table + bin, 1ull);
  }

  // Counts consecutive values with all threads of the block. The aligned part is read 16 bytes at
  // a time, and the few values before and after that part are read one by one.
  __device__ void add_values(const Element* x, long long size) {
    long long head = min(size, (long long)((0 - (unsigned long long)x) % 16 / sizeof(Element)));
    long long vectors = (size - head) / PER_VECTOR, tail = head + vectors * PER_VECTOR;
    if (threadIdx.x < head) add(x[threadIdx.x]);
    if (tail + threadIdx.x < size) add(x[tail + threadIdx.x]);
    for (long long i = threadIdx.x; i < vectors; i += blockDim.x) {
      uint4 vector = ((const uint4*)(x + head))[i];
      unsigned words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int j = 0; j < 4; j++) {
        add(words[j]);
        if (BITS == 16) add(words[j] >> 16);
      }
    }
  }

  // Moves the block's counts to the table. Every thread of the block must call it.
  __device__ void flush() {
    __syncthreads();
    for (unsigned i = threadIdx.x; i < span; i += blockDim.x) {
      if (shared_counts[i]) atomicAdd(table + low + i, (Count)shared_counts[i]);
      shared_counts[i] = 0;
    }
    // Each warp combines its zeros and peaks, so that only its first thread needs atomics.
    for (int step = 16; step; step /= 2) {
      zeros += __shfl_down_sync(~0u, zeros, step);
      peak = max(peak, __shfl_down_sync(~0u, peak, step));
    }
    if (threadIdx.x % 32 == 0) {
      if (zeros) atomicAdd(table, (Count)zeros);
      if (peak > table[BINS]) atomicMax(table + BINS, (Count)peak);
    }
    zeros = peak = 0;
    __syncthreads();
  }
};

// Row r of x counts for row `group[r]` of the table, or for none if that is out of range. With no
// `group`, all count for row 0. Each block takes an equal part of x.
extern "C" __global__ void __launch_bounds__(1024)
count(const Element* x, const long long* group, Count* tables, long long rows,
      long long in_features, long long layers, long long low, long long span) {
  for (unsigned i = threadIdx.x; i < span; i += blockDim.x) shared_counts[i] = 0;
  __syncthreads();
  Counter counter = {(unsigned)low, (unsigned)span, 0, 0, tables};
  long long size = rows * in_features;
  long long start = size * blockIdx.x / gridDim.x, end = size * (blockIdx.x + 1) / gridDim.x;
  bool has_counts = false;
  while (start < end) {
    long long layer = 0, stop = end;
    if (group) {
      // Take all the consecutive rows that count for the same layer.
      long long row = start / in_features;
      layer = group[row];
      while (++row * in_features < end && group[row] == layer) {}
      stop = min(end, row * in_features);
    }
    if (0 <= layer && layer < layers) {
      Count* table = tables + layer * (BINS + 2);
      if (has_counts && table != counter.table) counter.flush();
      counter.table = table;
      counter.add_values(x + start, stop - start);
      has_counts = true;
    }
    start = stop;
  }
  if (has_counts) counter.flush();
}
