// Streams, events and copies. Nothing runs until the host waits for it, or has polled it a few times.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <deque>
#include <memory>

#include "runtime.h"

namespace emulator {

// One recording of an event.
struct Mark {
  Stream* stream;
  bool reached = false;
  std::chrono::steady_clock::time_point time{};
};

struct Event {
  bool timed;
  std::shared_ptr<Mark> mark{};
};

// It does one of three things.
struct Step {
  std::function<void()> work;
  std::shared_ptr<Mark> awaited, recorded;
};

struct Stream {
  std::deque<Step> steps;
  // The driver finishes a destroyed stream's work.
  bool destroyed = false;

  bool is_ready() const { return !steps.empty() && (!steps[0].awaited || steps[0].awaited->reached); }
};

namespace {

std::vector<std::unique_ptr<Stream>> streams;

void take_step(Stream* stream) {
  Step step = std::move(stream->steps.front());
  stream->steps.pop_front();
  if (step.work && !fault) step.work();
  if (step.recorded) *step.recorded = {nullptr, true, std::chrono::steady_clock::now()};
}

// Runs `goal` until `is_done`. Other streams stand still unless it needs them, keep pace, or run ahead: a missing
// wait shows in one of the three.
template <class Condition>
void drive(Stream* goal, Condition is_done) {
  u32 eagerness = random_below(3);
  while (!is_done()) {
    Stream* next = goal;
    while (!next->is_ready()) next = next->steps[0].awaited->stream;
    if (random_below(2) < eagerness) {
      u32 others = 0;
      for (auto& stream : streams)
        if (stream.get() != goal && stream->is_ready() && random_below(++others) == 0) next = stream.get();
    }
    take_step(next);
  }
}

void finish(Stream* stream) {
  drive(stream, [&] { return stream->steps.empty(); });
}

void reach(const Mark* mark) {
  if (mark) drive(mark->stream, [&] { return mark->reached; });
}

Status push(Stream* stream, Step step) {
  if (!stream) die("the default stream is not emulated");
  stream->steps.push_back(std::move(step));
  return SUCCESS;
}

Status queue_transfer(Stream* stream, u64 to, u64 from, size_t bytes) {
  return enqueue(stream, [=] {
    for (u64 address : {to, from})
      if (locate(address, bytes) == Place::PAGEABLE) die("%#llx was unpinned while a copy of it was queued", address);
    memcpy((void*)to, (void*)from, bytes);
  });
}

bool is_host(Place place) { return place == Place::PINNED || place == Place::PAGEABLE; }

// Mapped host memory has an address on the device too.
bool is_reachable(u64 address, size_t bytes) {
  Place place = locate(address, bytes);
  return place == Place::DEVICE || place == Place::PINNED;
}

}  // namespace

Status enqueue(Stream* stream, std::function<void()> work) { return push(stream, {std::move(work), {}, {}}); }

void finish_all() {
  for (size_t first = random_below(streams.size()), turn = 0; turn < streams.size(); turn++)
    finish(streams[(first + turn) % streams.size()].get());
}

API cuCtxSynchronize() {
  ENTER;
  finish_all();
  return fault;
}

API cuStreamCreate(Stream** stream, u32) {
  ENTER;
  auto is_spent = [](auto& old) { return old->destroyed && old->steps.empty(); };
  streams.erase(std::remove_if(streams.begin(), streams.end(), is_spent), streams.end());
  *stream = streams.emplace_back(new Stream).get();
  return SUCCESS;
}

API cuStreamDestroy_v2(Stream* stream) {
  ENTER;
  stream->destroyed = true;
  return SUCCESS;
}

API cuStreamSynchronize(Stream* stream) {
  ENTER;
  finish(stream);
  return fault;
}

API cuStreamWaitEvent(Stream* stream, Event* event, u32) {
  ENTER;
  return push(stream, {{}, event->mark, {}});
}

API cuEventCreate(Event** event, u32 flags) {
  constexpr u32 DISABLE_TIMING = 2;
  ENTER;
  *event = new Event{!(flags & DISABLE_TIMING)};
  return SUCCESS;
}

API cuEventDestroy_v2(Event* event) {
  ENTER;
  delete event;
  return SUCCESS;
}

API cuEventRecord(Event* event, Stream* stream) {
  ENTER;
  event->mark = std::make_shared<Mark>(Mark{stream});
  return push(stream, {{}, {}, event->mark});
}

API cuEventQuery(Event* event) {
  ENTER;
  if (event->mark && !event->mark->reached && random_below(4)) return NOT_READY;
  reach(event->mark.get());
  return fault;
}

API cuEventSynchronize(Event* event) {
  ENTER;
  reach(event->mark.get());
  return fault;
}

API cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  ENTER;
  if (!start->timed || !end->timed || !start->mark || !end->mark) return INVALID_HANDLE;
  if (!start->mark->reached || !end->mark->reached) return NOT_READY;
  *milliseconds = std::chrono::duration<float, std::milli>(end->mark->time - start->mark->time).count();
  return SUCCESS;
}

API cuMemcpyHtoDAsync_v2(u64 to, const u8* from, size_t bytes, Stream* stream) {
  ENTER;
  Place source = locate((u64)from, bytes);
  if (!is_host(source) || !is_reachable(to, bytes)) return INVALID_VALUE;
  if (source == Place::PINNED) return queue_transfer(stream, to, (u64)from, bytes);
  return enqueue(stream, [to, staged = std::vector<u8>(from, from + bytes)] {
    memcpy((void*)to, staged.data(), staged.size());
  });
}

API cuMemcpyBatchAsync(u64* to, u64* from, size_t* bytes, size_t count, u32* attributes, size_t* firsts, size_t kinds,
                       size_t*, Stream* stream) {
  constexpr u32 IN_ORDER = 1;
  ENTER;
  if (!count || kinds != 1 || firsts[0] || attributes[0] != IN_ORDER) return INVALID_VALUE;
  for (size_t i = 0; i < count; i++) {
    if (!bytes[i] || !is_reachable(to[i], bytes[i])) return INVALID_VALUE;
    if (locate(from[i], bytes[i]) != Place::PINNED) die("a batch of copies from pageable memory is not emulated");
    queue_transfer(stream, to[i], from[i], bytes[i]);
  }
  return SUCCESS;
}

API cuMemcpyDtoHAsync_v2(u8* to, u64 from, size_t bytes, Stream* stream) {
  ENTER;
  Place target = locate((u64)to, bytes);
  if (!is_host(target) || !is_reachable(from, bytes)) return INVALID_VALUE;
  if (target == Place::PINNED) return queue_transfer(stream, (u64)to, from, bytes);
  finish(stream);
  if (!fault) memcpy(to, (void*)from, bytes);
  return fault;
}

API cuMemcpyDtoDAsync_v2(u64 to, u64 from, size_t bytes, Stream* stream) {
  ENTER;
  if (!is_reachable(to, bytes) || !is_reachable(from, bytes)) return INVALID_VALUE;
  if (to < from + bytes && from < to + bytes) die("a copy of %zu bytes from %#llx to %#llx overlaps", bytes, from, to);
  return queue_transfer(stream, to, from, bytes);
}

API cuMemsetD8Async(u64 to, u8 value, size_t bytes, Stream* stream) {
  ENTER;
  if (!is_reachable(to, bytes)) return INVALID_VALUE;
  return enqueue(stream, [=] { memset((void*)to, value, bytes); });
}

}  // namespace emulator
