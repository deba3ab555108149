// Shares tasks with helper threads. The caller waits only for tasks that a helper has begun, so a
// helper may share its core with another process.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "vectors.h"

#ifdef __SSE__
// x86 is many times slower on denormal numbers, so they count as zero while this lives.
struct NoDenormals {
  unsigned before = __builtin_ia32_stmxcsr();
  NoDenormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
  ~NoDenormals() { __builtin_ia32_ldmxcsr(before); }
};
#else
struct NoDenormals {};
#endif

// This thread's working memory, until it asks again.
static float* scratch(long floats) {
  struct alignas(64) Line {
    float floats[16];
  };
  thread_local std::vector<Line> lines;
  if ((long)lines.size() * 16 <= floats) lines.resize(floats / 16 + 1);
  return lines.data()->floats;
}

class Team {
 public:
  using Task = std::function<void(long)>;

  static void run(long threads, long tasks, const Task& task) {
    static Team& team = *new Team;  // Never destroyed: its helpers outlive main.
    [[maybe_unused]] NoDenormals guard;
    std::unique_lock<std::mutex> leading(team.leader, std::defer_lock);
    if (threads > 1 && tasks > 1 && leading.try_lock()) return team.lead(threads - 1, tasks, task);
    for (long index = 0; index < tasks; index++) task(index);
  }

 private:
  // Waking a thread costs as much as a small task, and an update's jobs come in quick succession.
  static constexpr std::chrono::microseconds WAKEFUL{300};

  std::mutex leader, bed;
  std::condition_variable start, finish;
  std::atomic<long> unclaimed{0}, unfinished{0}, wanted{0};
  long helpers = 0, count = 0;
  const Task* current = nullptr;

  void lead(long helping, long tasks, const Task& task) {
    for (; helpers < helping; helpers++) std::thread(&Team::help, this, helpers).detach();
    current = &task, count = tasks, unfinished = tasks, wanted = helping;
    unclaimed = tasks;
    ring(start);
    work();
    // A late helper has probably lost its core, and can have this one.
    await(finish, [&] { return unfinished == 0; });
  }

  void work() {
    // A claim keeps the job from ending, so `current` and `count` are safe to read after it.
    for (long left = unclaimed; left > 0; left = unclaimed)
      if (unclaimed.compare_exchange_weak(left, left - 1)) {
        (*current)(count - left);
        if (--unfinished == 0) ring(finish);
      }
  }

  void help(long rank) {
    [[maybe_unused]] NoDenormals guard;
    for (;; work()) await(start, [&] { return unclaimed > 0 && rank < wanted; });
  }

  template <class Condition>
  void await(std::condition_variable& alarm, Condition met) {
    auto bedtime = std::chrono::steady_clock::now() + WAKEFUL;
    while (!met() && std::chrono::steady_clock::now() < bedtime) std::this_thread::yield();
    if (met()) return;
    std::unique_lock<std::mutex> lock(bed);
    alarm.wait(lock, met);
  }

  void ring(std::condition_variable& alarm) {
    { std::lock_guard<std::mutex> lock(bed); }  // Whoever saw the old state is asleep by now.
    alarm.notify_all();
  }
};
