// A stand-in for NVIDIA's driver that runs our kernels on the CPU, for tests. scripts/cuda_emulator.py builds it.
//
// It is as unkind as CUDA's rules allow: work runs late and in a seeded random order, and new memory holds NaNs.
// Misuse that the driver would refuse gets the driver's error. Misuse that a GPU might survive aborts.
//
// FOREBAY_CUDA_EMULATOR holds settings with commas between them: the fields of `Settings`, as NAME=NUMBER, or as
// NAME for 1.
#pragma once

#include <cstddef>
#include <functional>
#include <mutex>
#include <vector>

#include "fiber.h"

namespace emulator {

struct Settings {
  u64 seed = 1;
  u64 gpus = 1;
  u64 driver = 12090;
  u64 architecture = 90;
  u64 memory = 4ull << 30;
  u64 integrated = 0;
  u64 graphs_fail = 0;
  // Of `cuMemHostRegister` alone.
  u64 pinning_fails = 0;
  // Of `cuMemHostAlloc` and of `cuModuleLoadDataEx`, as in some containers.
  u64 locking_fails = 0;
  u64 compiler_fails = 0;
  // These count launches and replays from 1. The first is refused at the call. The second is accepted and
  // fails when it runs, after which every call fails until the context is released.
  u64 launch_fails = 0;
  u64 kernel_fails = 0;
};

enum Status : int {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201,
  INVALID_PTX = 218,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  NOT_READY = 600,
  LAUNCH_OUT_OF_RESOURCES = 701,
  HOST_MEMORY_ALREADY_REGISTERED = 712,
  HOST_MEMORY_NOT_REGISTERED = 713,
  LAUNCH_FAILED = 719,
};

constexpr size_t PAGE = 4096;
// A NaN as f32, f16, bf16 and FP8.
constexpr u8 POISON = 0xff;
// What a block can have on sm_75, which has the least.
constexpr u32 MOST_SHARED = 64 << 10;

struct Launch {
  const Kernel* kernel;
  Dimensions grid;
  u32 threads, shared;
  std::vector<u8> params;
};

// context.cpp
extern std::mutex driver_lock;
extern Status fault;
const Settings& settings();
u32 random_below(u32 bound);
Status context_status();

// faults.cpp
extern thread_local const Launch* running;
void catch_faults();
[[noreturn]] __attribute__((format(printf, 1, 2))) void die(const char* format, ...);

// blocks.cpp
void run(const Launch& launch);

// memory.cpp
enum class Place { DEVICE, PINNED, PAGEABLE, ASTRIDE };
Place locate(u64 address, size_t bytes);
u8* reserve(size_t bytes);

// streams.cpp
struct Stream;
Status enqueue(Stream* stream, std::function<void()> work);
void finish_all();

}  // namespace emulator

#define API extern "C" EXPORTED emulator::Status

// Begins a call that needs a context.
#define ENTER                                 \
  std::lock_guard held(emulator::driver_lock); \
  if (emulator::Status status = emulator::context_status()) return status
