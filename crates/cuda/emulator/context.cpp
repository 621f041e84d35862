// The device, its context and the emulator's settings.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "runtime.h"

namespace emulator {

std::mutex driver_lock;
Status fault;

static u32 holders;
static thread_local void* current;

static Settings read_settings() {
  Settings read;
  const std::pair<const char*, u64*> fields[] = {
#define FIELD(name) {#name, &read.name}
      FIELD(seed),       FIELD(gpus),        FIELD(driver),        FIELD(architecture), FIELD(memory),
      FIELD(integrated), FIELD(graphs_fail), FIELD(pinning_fails), FIELD(launch_fails), FIELD(kernel_fails),
      FIELD(locking_fails), FIELD(compiler_fails),
  };
  const char* variable = getenv("FOREBAY_CUDA_EMULATOR");
  char* text = strdup(variable ? variable : "");
  for (char *rest = text, *value; (value = strsep(&rest, ","));) {
    if (!*value) continue;
    char *name = strsep(&value, "="), *end = nullptr;
    u64* field = nullptr;
    for (auto [known, place] : fields)
      if (!strcmp(name, known)) field = place;
    if (!field) die("there is no setting %s; see runtime.h", name);
    *field = value ? strtoull(value, &end, 10) : 1;
    if (value && (end == value || *end)) die("the setting %s needs a whole number", name);
  }
  free(text);
  return read;
}

const Settings& settings() {
  static const Settings read = read_settings();
  return read;
}

u32 random_below(u32 bound) {
  static u64 state = settings().seed;
  state = state * 6364136223846793005ull + 1442695040888963407ull;
  return (state >> 32) * bound >> 32;
}

Status context_status() { return current && holders ? fault : INVALID_CONTEXT; }

API cuDriverGetVersion(int* version) {
  *version = settings().driver;
  return SUCCESS;
}

API cuInit(u32 flags) { return flags ? INVALID_VALUE : settings().gpus ? SUCCESS : NO_DEVICE; }

API cuGetErrorName(Status status, const char** name) {
  switch (status) {
#define NAME(error)              \
  case error:                    \
    *name = "CUDA_ERROR_" #error; \
    return SUCCESS
    NAME(INVALID_VALUE);
    NAME(OUT_OF_MEMORY);
    NAME(NO_DEVICE);
    NAME(INVALID_DEVICE);
    NAME(INVALID_CONTEXT);
    NAME(INVALID_PTX);
    NAME(INVALID_HANDLE);
    NAME(NOT_FOUND);
    NAME(NOT_READY);
    NAME(LAUNCH_OUT_OF_RESOURCES);
    NAME(HOST_MEMORY_ALREADY_REGISTERED);
    NAME(HOST_MEMORY_NOT_REGISTERED);
    NAME(LAUNCH_FAILED);
    default:
      return INVALID_VALUE;
  }
}

API cuDeviceGetCount(int* count) {
  *count = settings().gpus;
  return SUCCESS;
}

API cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return (u64)ordinal < settings().gpus ? SUCCESS : INVALID_DEVICE;
}

API cuDeviceGetPCIBusId(char* address, int size, int device) {
  snprintf(address, size, "0000:%02X:00.0", 0xe0 + device);
  return SUCCESS;
}

API cuDeviceGetName(char* name, int size, int) {
  snprintf(name, size, "Emulated GPU");
  return SUCCESS;
}

API cuDeviceGetAttribute(int* value, int attribute, int) {
  enum { MULTIPROCESSOR_COUNT = 16, INTEGRATED = 18, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
  enum { MEMORY_CLOCK_RATE = 36, GLOBAL_MEMORY_BUS_WIDTH = 37 };
  switch (attribute) {
    case MULTIPROCESSOR_COUNT: *value = 4; break;
    case MEMORY_CLOCK_RATE: *value = 7000000; break;
    case GLOBAL_MEMORY_BUS_WIDTH: *value = 256; break;
    case INTEGRATED: *value = settings().integrated; break;
    case CAPABILITY_MAJOR: *value = settings().architecture / 10; break;
    case CAPABILITY_MINOR: *value = settings().architecture % 10; break;
    default: return INVALID_VALUE;
  }
  return SUCCESS;
}

API cuDevicePrimaryCtxSetFlags_v2(int, u32) { return SUCCESS; }

API cuDevicePrimaryCtxRetain(void** context, int) {
  std::lock_guard held(driver_lock);
  holders++;
  *context = &holders;
  return SUCCESS;
}

API cuDevicePrimaryCtxRelease_v2(int) {
  std::lock_guard held(driver_lock);
  if (!holders) die("the context was released more often than it was retained");
  if (--holders == 0) {
    finish_all();
    fault = SUCCESS;
  }
  return SUCCESS;
}

API cuCtxGetCurrent(void** context) {
  *context = current;
  return SUCCESS;
}

API cuCtxSetCurrent(void* context) {
  current = context;
  return SUCCESS;
}

}  // namespace emulator
