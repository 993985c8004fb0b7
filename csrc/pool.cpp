#include "pool.h"

#include <chrono>
#if defined(__linux__)
#include <sched.h>
#endif

namespace saguaro {
namespace {

// Most waits end within the tail of one product. After that, other threads may have the core.
constexpr auto kSpin = std::chrono::microseconds(50);
// Long enough to bridge the Python between two passes, since waking a sleeper is slow.
constexpr auto kStayAwake = std::chrono::milliseconds(4);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

#if defined(__linux__)
Pin::Pin(const std::vector<int>& cores) {
  if (cores.empty()) return;
  cpu_set_t wanted;
  CPU_ZERO(&wanted);
  for (const int core : cores) CPU_SET(core, &wanted);
  previous_.resize(sizeof(cpu_set_t) / sizeof(unsigned long));
  // A refusal costs speed alone.
  if (sched_getaffinity(0, sizeof(cpu_set_t), reinterpret_cast<cpu_set_t*>(previous_.data())) != 0 ||
      sched_setaffinity(0, sizeof(cpu_set_t), &wanted) != 0) {
    previous_.clear();
  }
}

Pin::~Pin() {
  if (previous_.empty()) return;
  sched_setaffinity(0, sizeof(cpu_set_t), reinterpret_cast<cpu_set_t*>(previous_.data()));
}
#else
Pin::Pin(const std::vector<int>&) {}
Pin::~Pin() {}
#endif

Pool::Pool(int threads, std::vector<int> cores) : threads_(threads), cores_(std::move(cores)) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] {
        const Pin pin(cores_of(thread));
        while (!stopping_) {
          wait_until([this] { return unclaimed_ > 0 || stopping_; });
          work();
        }
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  wake();
  for (std::thread& worker : workers_) worker.join();
}

std::vector<int> Pool::cores_of(int thread) const {
  return int(cores_.size()) == threads_ ? std::vector{cores_[thread]} : cores_;
}

// The loop ends when its items are done, not when all threads have come: one that the system has
// put aside holds nobody up unless it has claimed an item.
void Pool::run(int count, const void* body, Call call) {
  body_ = body;
  call_ = call;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  wake();
  work();
  wait_until([this] { return unfinished_ == 0; });
}

void Pool::work() {
  for (int left = unclaimed_; left > 0; left = unclaimed_) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    call_(body_, count_ - left);
    if (--unfinished_ == 0) wake();
  }
}

template <typename Ready>
void Pool::wait_until(Ready ready) {
  if (ready()) return;
  auto start = std::chrono::steady_clock::now();
  unsigned rests = rests_;
  while (!ready()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited < kSpin) {
      relax();
    } else if (waited < kStayAwake && rests == rests_) {
      std::this_thread::yield();
    } else {
      std::unique_lock lock(sleep_);
      ++sleepers_;
      // A worker that wakes to find the items taken spins again, since more loops will follow.
      if (!ready()) woken_.wait(lock);
      --sleepers_;
      start = std::chrono::steady_clock::now();
      rests = rests_;
    }
  }
}

void Pool::wake() {
  if (sleepers_ == 0) return;
  const std::lock_guard lock(sleep_);
  woken_.notify_all();
}

}  // namespace saguaro
