// A fake libcuda.so.1 with two devices, which the real cuda-bindings loads and calls.
// It refuses what the real driver refuses, and passes each launch to an emulated kernel.
#include <cstring>
#include <map>
#include <string>

enum { OK = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_IMAGE = 200,
       INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500 };
struct Function { long long context, shared_limit; };

static bool initialised;
static thread_local long long current_context;
extern "C" {
// The test reads these values: the context, the stream, the blocks and the bytes of shared memory.
long long last_launch[4];
// The test sets these two to functions of the kernel that it has built with emulate.h.
void (*emulated_launch)(void*, unsigned, unsigned, unsigned, long long*);
void* emulated_kernel;
}

static int init(unsigned) { initialised = true; return OK; }
static int get_device(int* device, int ordinal) {
  *device = ordinal;
  return !initialised ? NOT_INITIALIZED : ordinal < 2 ? OK : INVALID_DEVICE;
}
static int retain(long long* context, int device) { *context = 100 + device; return OK; }
static int get_context(long long* context) { *context = current_context; return OK; }
static int set_context(long long context) { current_context = context; return OK; }
static int load(long long* module, const char* image) {
  *module = current_context;
  return !current_context ? INVALID_CONTEXT : memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : OK;
}
static int get_function(Function** function, long long module, const char* name) {
  *function = new Function{module, 48 << 10};
  return strcmp(name, "count") ? NOT_FOUND : OK;
}
static int set_attribute(Function* function, int attribute, int value) {
  function->shared_limit = value;
  // Attribute 8 is the most dynamic shared memory, for which sm_75 allows 64 kB.
  return attribute == 8 && value <= 64 << 10 ? OK : INVALID_VALUE;
}
static int launch(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                  unsigned threads_y, unsigned threads_z, unsigned shared, long long stream,
                  long long** parameters, void** extra) {
  if (function->context != current_context) return INVALID_HANDLE;
  if (!x || y * z * threads_y * threads_z != 1 || threads > 1024 || threads % 32) return INVALID_VALUE;
  long long arguments[12] = {};
  for (int i = 0; i < 8; i++) arguments[i] = *parameters[i];
  if (extra || shared > function->shared_limit || shared < 4 * arguments[7]) return INVALID_VALUE;
  long long seen[] = {current_context, stream, x, shared};
  memcpy(last_launch, seen, sizeof seen);
  emulated_launch(emulated_kernel, x, y, 64, arguments);  // 1,024 CPU threads would be slow.
  return OK;
}

extern "C" int cuGetProcAddress_v2(const char* name, void** address, int, long long, int*) {
  static std::map<std::string, void*> functions = {
      {"cuInit", (void*)init}, {"cuDeviceGet", (void*)get_device},
      {"cuDevicePrimaryCtxRetain", (void*)retain}, {"cuCtxGetCurrent", (void*)get_context},
      {"cuCtxSetCurrent", (void*)set_context}, {"cuModuleLoadData", (void*)load},
      {"cuModuleGetFunction", (void*)get_function}, {"cuFuncSetAttribute", (void*)set_attribute},
      {"cuLaunchKernel", (void*)launch}};
  *address = functions[name];
  return OK;
}
