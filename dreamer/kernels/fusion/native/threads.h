// Shares tasks with helper threads. A thread takes the first task that is ready, so one that loses
// its core to another process holds up only what depends on the task that it has begun.
#pragma once
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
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

using Task = void (*)(const void* argument, long index, long count);

// As `schedule.Schedule` fills it. Its tasks may run in any order, once `needs` stages have ended.
struct Stage {
  Task task;  // Null for Python's own.
  const void* argument;
  int64_t tasks, needs, follower_count;
  const int64_t* followers;
  int64_t waiting, claimed, unfinished;
};

struct Schedule {
  Stage* stages;
  int64_t count, threads;
  int64_t unfinished, running;  // Stages; and native tasks.
};

class Team {
 public:
  static Team& shared() {
    static Team& team = *new Team;  // Never destroyed: its helpers outlive main.
    return team;
  }

  void open(Schedule& schedule) {
    for (Stage* s = schedule.stages; s < schedule.stages + schedule.count; s++)
      s->waiting = s->needs, s->claimed = 0, s->unfinished = s->tasks;
    schedule.unfinished = schedule.count, schedule.running = 0;
    Lock lock(mutex);
    for (; helpers < schedule.threads - 1; helpers++) std::thread(&Team::help, this, helpers).detach();
    schedules.push_back(&schedule);
    announce();
  }

  // Works until one of Python's stages is ready, and returns it; or -1 when all have ended.
  long advance(Schedule& schedule, long ended) {
    [[maybe_unused]] NoDenormals guard;
    Lock lock(mutex, std::defer_lock);
    relock(lock);
    if (ended >= 0) finish(schedule, schedule.stages[ended]);
    while (schedule.unfinished) {
      if (Stage* own = ready(schedule, false)) return own->claimed++, own - schedule.stages;
      if (!work(schedule, lock)) await(lock);
    }
    return -1;
  }

  // Starts no more of its tasks, and waits for those that have begun.
  void close(Schedule& schedule) {
    Lock lock(mutex);
    schedules.erase(std::remove(schedules.begin(), schedules.end(), &schedule), schedules.end());
    while (schedule.running) await(lock);
  }

  std::atomic<long> idle_nanoseconds{0};

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Clock = std::chrono::steady_clock;
  // Waking a thread costs as much as a small task, and an update's stages come in quick succession.
  static constexpr std::chrono::microseconds WAKEFUL{300};

  std::mutex mutex;
  std::condition_variable alarm;
  std::atomic<long> news{0};
  std::vector<Schedule*> schedules;
  long helpers = 0;

  static Stage* ready(Schedule& schedule, bool native) {
    for (Stage* s = schedule.stages; s < schedule.stages + schedule.count; s++)
      if (!s->waiting && s->claimed < s->tasks && bool(s->task) == native) return s;
    return nullptr;
  }

  bool work(Schedule& schedule, Lock& lock) {
    Stage* stage = ready(schedule, true);
    if (!stage) return false;
    const long index = stage->claimed++;
    schedule.running++;
    lock.unlock();
    stage->task(stage->argument, index, stage->tasks);
    relock(lock);
    if (!--schedule.running) announce();
    finish(schedule, *stage);
    return true;
  }

  void finish(Schedule& schedule, Stage& stage) {
    if (--stage.unfinished) return;
    for (long i = 0; i < stage.follower_count; i++) schedule.stages[stage.followers[i]].waiting--;
    schedule.unfinished--;
    announce();
  }

  void help(long rank) {
    [[maybe_unused]] NoDenormals guard;
    auto wants_it = [&](Schedule* each) { return rank + 1 < each->threads && ready(*each, true); };
    for (Lock lock(mutex);;) {
      auto found = std::find_if(schedules.begin(), schedules.end(), wants_it);
      found == schedules.end() ? await(lock) : (void)work(**found, lock);
    }
  }

  void announce() { news++, alarm.notify_all(); }

  // It is held for less time than it takes to fall asleep.
  static void relock(Lock& lock) {
    while (!lock.try_lock()) std::this_thread::yield();
  }

  void await(Lock& lock) {
    const long known = news;
    const auto start = Clock::now();
    lock.unlock();
    while (news == known && Clock::now() < start + WAKEFUL) std::this_thread::yield();
    relock(lock);
    alarm.wait(lock, [&] { return news != known; });
    idle_nanoseconds += std::chrono::nanoseconds(Clock::now() - start).count();
  }
};

extern "C" {

void open_schedule(Schedule* schedule) { Team::shared().open(*schedule); }
int advance_schedule(Schedule* schedule, int ended) { return Team::shared().advance(*schedule, ended); }
void close_schedule(Schedule* schedule) { Team::shared().close(*schedule); }

// Summed over the threads, for benchmarks.
double idle_seconds() { return Team::shared().idle_nanoseconds * 1e-9; }

void run_stage(Task task, const void* argument, int tasks, int threads) {
  if (threads == 1 || tasks == 1) {
    [[maybe_unused]] NoDenormals guard;
    for (long index = 0; index < tasks; index++) task(argument, index, tasks);
    return;
  }
  Stage stage = {task, argument, tasks};
  Schedule schedule = {&stage, 1, threads};
  open_schedule(&schedule), advance_schedule(&schedule, -1), close_schedule(&schedule);
}
}
