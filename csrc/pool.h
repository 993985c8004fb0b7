// Persistent threads that share the items of one loop at a time with the calling thread.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace saguaro {

// Keeps the current thread on some cores while it lives. It does nothing where the system has no
// affinity call, or if no cores are given.
class Pin {
 public:
  explicit Pin(const std::vector<int>& cores);
  ~Pin();
  Pin(const Pin&) = delete;

 private:
  std::vector<unsigned long> previous_;
};

class Pool {
 public:
  // With as many cores as threads each thread gets its own; otherwise all may use any of them.
  Pool(int threads, std::vector<int> cores);
  ~Pool();

  int threads() const { return threads_; }

  // Sends the waiting threads of all pools to sleep now, since another process is to have the cores.
  static void rest() { ++rests_; }

  // The right to run loops. The caller is one of the threads, and gets its own affinity back after.
  struct Turn {
    std::lock_guard<std::mutex> lock;
    Pin pin;
  };
  Turn take_turn() { return {std::lock_guard(turn_), Pin(cores_of(0))}; }

  // Calls body(item) for each item below `count`, handing them out in order, and waits for all.
  template <typename Body>
  void for_each(int count, const Body& body) {
    if (count == 1 || threads_ == 1) {
      for (int item = 0; item < count; ++item) body(item);
      return;
    }
    run(count, &body, [](const void* erased, int item) { (*static_cast<const Body*>(erased))(item); });
  }

 private:
  using Call = void (*)(const void*, int);
  std::vector<int> cores_of(int thread) const;
  void run(int count, const void* body, Call call);
  void work();
  void stop();
  template <typename Ready>
  void wait_until(Ready ready);
  void wake();

  static inline std::atomic<unsigned> rests_{0};
  const int threads_;
  const std::vector<int> cores_;
  std::vector<std::thread> workers_;
  std::mutex turn_, sleep_;
  std::condition_variable woken_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  // The loop in progress. A thread reads these only while it holds an unfinished item.
  const void* body_ = nullptr;
  Call call_ = nullptr;
  int count_ = 0;
  alignas(64) std::atomic<int> unclaimed_{0};
  alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace saguaro
