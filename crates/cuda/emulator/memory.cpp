// Device memory and page-locked memory. Both are in the process's address space, between guard pages.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>

#include "runtime.h"

namespace emulator {

namespace {

// All that the driver promises.
constexpr size_t ALIGNMENT = 256;
constexpr size_t GUARD = 16 * PAGE;

enum class Kind { DEVICE, ALLOCATED, REGISTERED };

struct Range {
  size_t bytes;
  Kind kind;
};

std::map<u64, Range> ranges;
size_t used;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Copy-on-write views of one file of poison, so that memory costs nothing until it is touched.
void poison(u8* start, size_t bytes) {
  constexpr size_t PIECE = 4 << 20;
  static const int file = [] {
    int made = memfd_create("poison", MFD_CLOEXEC);
    std::vector<u8> piece(PIECE, POISON);
    if (write(made, piece.data(), PIECE) != PIECE) die("cannot make a file in memory: %s", strerror(errno));
    return made;
  }();
  for (size_t done = 0; done < bytes; done += PIECE) {
    int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(start + done, std::min(PIECE, bytes - done), PROT_READ | PROT_WRITE, flags, file, 0) == MAP_FAILED)
      die("cannot map %zu bytes: %s", bytes, strerror(errno));
  }
}

// It ends as near to the guard as its alignment allows.
u64 allocate(size_t bytes, Kind kind) {
  size_t mapped = round_up(bytes, PAGE);
  u64 address = (u64)reserve(mapped) + mapped - round_up(bytes, ALIGNMENT);
  ranges[address] = {bytes, kind};
  return address;
}

Status release(u64 address, Kind kind) {
  auto found = ranges.find(address);
  if (found == ranges.end() || found->second.kind != kind) return INVALID_VALUE;
  size_t bytes = found->second.bytes, mapped = round_up(bytes, PAGE);
  finish_all();
  u8 *start = (u8*)(address / PAGE * PAGE), *data = (u8*)address;
  auto intact = [](u8 byte) { return byte == POISON; };
  if (!std::all_of(start, data, intact) || !std::all_of(data + bytes, start + mapped, intact))
    die("something wrote just outside the %zu bytes at %p", bytes, data);
  munmap(start - GUARD, mapped + 2 * GUARD);
  ranges.erase(found);
  if (kind == Kind::DEVICE) used -= bytes;
  return SUCCESS;
}

}  // namespace

u8* reserve(size_t bytes) {
  void* all = mmap(nullptr, bytes + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (all == MAP_FAILED) die("cannot reserve %zu bytes: %s", bytes, strerror(errno));
  poison((u8*)all + GUARD, bytes);
  return (u8*)all + GUARD;
}

Place locate(u64 address, size_t bytes) {
  auto after = ranges.lower_bound(address + bytes);
  if (after == ranges.begin()) return Place::PAGEABLE;
  auto [start, range] = *--after;
  if (start + range.bytes <= address) return Place::PAGEABLE;
  if (start > address || start + range.bytes < address + bytes) return Place::ASTRIDE;
  return range.kind == Kind::DEVICE ? Place::DEVICE : Place::PINNED;
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
  ENTER;
  *total = settings().memory;
  *free = *total - used;
  return SUCCESS;
}

API cuMemAlloc_v2(u64* address, size_t bytes) {
  ENTER;
  if (!bytes) return INVALID_VALUE;
  if (bytes > settings().memory - used) return OUT_OF_MEMORY;
  used += bytes;
  *address = allocate(bytes, Kind::DEVICE);
  return SUCCESS;
}

API cuMemFree_v2(u64 address) {
  ENTER;
  return release(address, Kind::DEVICE);
}

API cuMemHostAlloc(u64* address, size_t bytes, u32) {
  ENTER;
  if (!bytes) return INVALID_VALUE;
  if (settings().locking_fails || bytes > sysconf(_SC_PHYS_PAGES) * PAGE) return OUT_OF_MEMORY;
  *address = allocate(bytes, Kind::ALLOCATED);
  return SUCCESS;
}

API cuMemFreeHost(u64 address) {
  ENTER;
  return release(address, Kind::ALLOCATED);
}

API cuMemHostGetDevicePointer_v2(u64* on_device, u64 address, u32 flags) {
  ENTER;
  if (flags || locate(address, 1) != Place::PINNED) return INVALID_VALUE;
  *on_device = address;
  return SUCCESS;
}

API cuMemHostRegister_v2(u64 address, size_t bytes, u32) {
  ENTER;
  if (!address || !bytes) return INVALID_VALUE;
  if (settings().pinning_fails) return OUT_OF_MEMORY;
  if (locate(address, bytes) != Place::PAGEABLE) return HOST_MEMORY_ALREADY_REGISTERED;
  ranges[address] = {bytes, Kind::REGISTERED};
  return SUCCESS;
}

API cuMemHostUnregister(u64 address) {
  // It works after a fault too, since the range is about to be unmapped and may be handed out again.
  std::lock_guard held(driver_lock);
  auto found = ranges.find(address);
  if (found == ranges.end() || found->second.kind != Kind::REGISTERED) return HOST_MEMORY_NOT_REGISTERED;
  ranges.erase(found);
  return context_status();
}

}  // namespace emulator
